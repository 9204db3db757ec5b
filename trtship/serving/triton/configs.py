"""The configuration files of an ensemble: four `config.pbtxt` files, and the Python models' `trtship.json`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from trtship.bundle import ModelSpec
from trtship.bundle.input_spec import INPUT_NAME
from trtship.bundle.schema import Record
from trtship.runtime.imaging.preprocessing import ResizeTransform
from trtship.runtime.model import DEFAULT_MAX_WAIT
from trtship.runtime.results import PredictOptions
from trtship.serving.tensors import IMAGE_INPUT, TensorMetadata, list_result_tensors

TRANSFORM_TENSOR_NAME = "placement"  # one `ResizeTransform` per image, from preprocessing to post-processing
# Distinguishes the network's outputs from the ensemble's, which have the same names if the task is raw.
NETWORK_OUTPUT_PREFIX = "raw_"
STEP_CONFIG_FILE = "trtship.json"

ProtoMessage = dict[str, Any]


class StepConfig(Record, frozen=True):
    """The content of `trtship.json`, which the preprocessing and post-processing models read."""

    spec: ModelSpec = msgspec.field(name="description")
    options: PredictOptions
    exact: bool
    max_batch: int


@dataclass(frozen=True)
class NetworkModelConfig:
    """The Triton model that runs the network, between preprocessing and post-processing."""

    backend: str
    precision: str
    max_batch: int
    files: Mapping[str, str]  # maps each file name in the Triton model to its name in the bundle
    instance_kind: str | None  # KIND_CPU or KIND_GPU. With None, Triton uses the GPUs if any, or else the CPU.
    gpus: Sequence[int]  # for KIND_GPU. Empty means every GPU.
    filenames_by_compute_capability: Mapping[str, str] = field(default_factory=dict)


class _ProtoEnumValue(str):
    """A protobuf enum value, which the text format writes without quotes."""


def build_model_configs(
    model_name: str, spec: ModelSpec, network: NetworkModelConfig, python_instance_count: int
) -> dict[str, ProtoMessage]:
    """Return the Triton `ModelConfig` of the ensemble and of its three steps, by model name.

    Only the network has Triton batching. The other models declare the batch axis as an ordinary dynamic dimension, so
    that the number of boxes can differ between images.
    """
    network_input = TensorMetadata(INPUT_NAME, "FP32", (-1, *spec.input_shape))
    transform = TensorMetadata(TRANSFORM_TENSOR_NAME, "INT32", (-1, len(ResizeTransform._fields)))
    network_outputs = [TensorMetadata(name, "FP32", (-1, *shape)) for name, shape in spec.outputs.items()]
    prefixed_outputs = [replace(output, name=NETWORK_OUTPUT_PREFIX + output.name) for output in network_outputs]
    result_tensors = list_result_tensors(spec)
    python_config = {
        "backend": "python",
        "instance_group": [{"kind": _ProtoEnumValue("KIND_CPU"), "count": python_instance_count}],
    }
    network_io = _declare_io([network_input], network_outputs, is_batched=True)
    step_configs: dict[str, ProtoMessage] = {
        f"{model_name}_preprocess": python_config | _declare_io([IMAGE_INPUT], [network_input, transform]),
        f"{model_name}_network": _build_network_config(network) | network_io,
        f"{model_name}_postprocess": python_config | _declare_io([transform, *prefixed_outputs], result_tensors),
    }
    ensemble_config = {
        "platform": "ensemble",
        **_declare_io([IMAGE_INPUT], result_tensors),
        "ensemble_scheduling": {"step": [_build_ensemble_step(name, config) for name, config in step_configs.items()]},
    }
    return {name: {"name": name, **config} for name, config in {**step_configs, model_name: ensemble_config}.items()}


def _build_ensemble_step(model_name: str, config: ProtoMessage) -> ProtoMessage:
    prefix = "" if config["backend"] == "python" else NETWORK_OUTPUT_PREFIX
    return {
        "model_name": model_name,
        "model_version": -1,
        "input_map": [{"key": tensor["name"], "value": tensor["name"]} for tensor in config["input"]],
        "output_map": [{"key": tensor["name"], "value": prefix + tensor["name"]} for tensor in config["output"]],
    }


def _build_network_config(network: NetworkModelConfig) -> ProtoMessage:
    config: ProtoMessage = {"backend": network.backend, "max_batch_size": network.max_batch}
    if network.instance_kind:
        config["instance_group"] = [{"kind": _ProtoEnumValue(network.instance_kind), "gpus": list(network.gpus)}]
    config["cc_model_filenames"] = [
        {"key": capability, "value": filename}
        for capability, filename in network.filenames_by_compute_capability.items()
    ]
    return config | {"dynamic_batching": {"max_queue_delay_microseconds": round(DEFAULT_MAX_WAIT * 1e6)}}


def _declare_io(
    inputs: Sequence[TensorMetadata], outputs: Sequence[TensorMetadata], *, is_batched: bool = False
) -> ProtoMessage:
    """The `input` and `output` fields. If `is_batched`, Triton adds the batch axis, so `dims` omits it."""

    def declare_tensor(tensor: TensorMetadata) -> ProtoMessage:
        data_type = _ProtoEnumValue("TYPE_STRING" if tensor.datatype == "BYTES" else f"TYPE_{tensor.datatype}")
        dims = tensor.shape[1:] if is_batched else tensor.shape
        # Triton rejects empty `dims`, so a scalar is declared as [1] with an empty `reshape`.
        shape_fields = {"dims": dims} if dims else {"dims": (1,), "reshape": {}}
        return {"name": tensor.name, "data_type": data_type, **shape_fields}

    return {"input": list(map(declare_tensor, inputs)), "output": list(map(declare_tensor, outputs))}


def format_pbtxt(message: ProtoMessage, indent: str = "") -> Iterator[str]:
    """Yield `message` as lines of protobuf text format. A list repeats its field, and a tuple is written inline."""
    for key, values in message.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, dict):
                yield from (f"{indent}{key} {{", *format_pbtxt(value, indent + "  "), f"{indent}}}")
            else:
                yield f"{indent}{key}: {value if isinstance(value, _ProtoEnumValue) else json.dumps(value)}"
