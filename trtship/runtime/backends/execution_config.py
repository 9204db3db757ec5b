"""The backend, precision and device that a model runs on."""

from dataclasses import dataclass
from enum import StrEnum

from trtship.bundle import Precision


class Backend(StrEnum):
    AUTO = "auto"
    TENSORRT = "tensorrt"
    ONNXRUNTIME = "onnxruntime"
    OPENVINO = "openvino"


@dataclass(frozen=True)
class ExecutionConfig:
    """The backend, precision and device of a loaded model. It is the type of `Model.choice`.

    Attributes:
        backend: "tensorrt", "onnxruntime" or "openvino".
        precision: "fp32", "fp16" or "int8".
        gpu: The GPU's index, or None for the CPU.
        passed_over: The faster configurations that "auto" skipped, each with its reason.
        exact: Whether reduced-size JPEG decoding and letterbox trimming are disabled.
        screen: The configuration of a cascade's classifier, or None.
        additional_gpus: The indices of the other GPUs that hold a replica of the model.
    """

    backend: Backend
    precision: Precision
    gpu: int | None
    passed_over: tuple[str, ...] = ()
    exact: bool = False
    screen: "ExecutionConfig | None" = None
    additional_gpus: tuple[int, ...] = ()

    @property
    def device(self) -> str:
        """The device as a string: "cpu", "cuda:0", or a list such as "cuda:0,cuda:1"."""
        return "cpu" if self.gpu is None else ",".join(f"cuda:{gpu}" for gpu in (self.gpu, *self.additional_gpus))

    @property
    def emulated(self) -> bool:
        """Whether this is FP16 on a CPU, which reproduces FP16 rounding and overflow with FP32 kernels."""
        return self.precision == Precision.FP16 and self.gpu is None

    def __str__(self) -> str:
        name = f"{self.backend} {self.precision} on {self.device}" + (" (emulated)" if self.emulated else "")
        return f"{name}, screened by {self.screen}" if self.screen else name
