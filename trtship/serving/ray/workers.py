"""Choosing the number of Ray workers, and the CPU cores and GPUs of each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trtship.errors import OptionError, UnavailableError, parse_choice
from trtship.runtime.backends.devices import DeviceKind, Devices, parse_device
from trtship.runtime.backends.execution_config import Backend

_MAX_CORES_PER_CPU_WORKER = 8  # beyond this, one process is limited by the GIL


@dataclass(frozen=True)
class WorkerPlan:
    worker_count: int
    cores_per_worker: int
    gpus_per_worker: int  # 0 or 1

    def __str__(self) -> str:
        gpu_text = " and a GPU" if self.gpus_per_worker else ""
        return f"{self.worker_count} worker(s), each with {self.cores_per_worker} core(s){gpu_text}"


def plan_workers(node_resources: Sequence[Mapping[str, float]], device: Devices, backend: str) -> WorkerPlan:
    """Plan one worker per GPU if `device` and `backend` allow it, and otherwise CPU workers.

    CPU workers get the core count that leaves the fewest cores idle, and the highest such count on a tie.
    Raises OptionError if `device` has GPU indices, and UnavailableError if no node has the required resource.
    """
    device_kind = parse_device(device).kind
    if device_kind == DeviceKind.CUDA_INDICES:
        raise OptionError(
            f"--device cannot have GPU indices with --ray, because Ray assigns the GPUs; got {device}.",
            remedy="Use auto, cpu or cuda.",
        )
    gpu_nodes = [node for node in node_resources if node.get("GPU", 0) >= 1]
    if gpu_nodes and device_kind != DeviceKind.CPU and parse_choice(Backend, backend) != Backend.OPENVINO:
        core_count = min(int(node.get("CPU", 0) // node["GPU"]) for node in gpu_nodes)
        return WorkerPlan(sum(int(node["GPU"]) for node in gpu_nodes), core_count, 1)
    if device_kind in (DeviceKind.CUDA, DeviceKind.CUDA_ALL):
        raise UnavailableError(
            f"The Ray cluster has no GPU that --backend {backend} can use.",
            remedy="Add a node with a GPU, or pass --device cpu.",
        )
    plans = [
        WorkerPlan(sum(int(node.get("CPU", 0) // core_count) for node in node_resources), core_count, 0)
        for core_count in range(1, _MAX_CORES_PER_CPU_WORKER + 1)
    ]
    if not plans[0].worker_count:
        raise UnavailableError("The Ray cluster has no CPUs.", remedy="Add a node with: ray start --address=HEAD")
    return max(plans, key=lambda plan: (plan.worker_count * plan.cores_per_worker, plan.cores_per_worker))
