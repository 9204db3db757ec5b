"""The CPU's model and instruction sets, the number of usable cores, and thread counts derived from it."""

import ctypes
import math
import os
import platform
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

from trtship.errors import OptionError

CORES_VARIABLE = "TRTSHIP_CORES"

_SIMD_FLAGS = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "avx512_bf16", "avx512_fp16", "amx_int8", "asimddp")


def get_usable_core_count() -> int:
    """The number of cores in this process's affinity mask, capped by `get_core_limit`."""
    return get_core_limit() or len(os.sched_getaffinity(0))


def get_core_limit() -> int | None:
    """TRTSHIP_CORES, or else the cgroup quota. None unless that is less than the core count of the affinity mask."""
    value = os.environ.get(CORES_VARIABLE, "").strip()
    if value and not (value.isdecimal() and int(value)):
        raise OptionError(
            f"{CORES_VARIABLE} must be a positive integer, got {value!r}.",
            remedy="Set it to a number of cores, such as 4, or unset it.",
        )
    limit = int(value) if value else read_cgroup_quota()
    return limit if limit and limit < len(os.sched_getaffinity(0)) else None


@cache
def read_cgroup_quota(root: Path = Path("/")) -> int | None:
    """The lowest cgroup v2 `cpu.max` of this process's cgroup and its ancestors, in cores, or None if unlimited.

    A process that runs more threads than its quota is throttled in every scheduling period.
    """
    quotas = []
    with suppress(OSError):
        process_cgroup = Path((root / "proc/self/cgroup").read_text().rpartition("0::/")[2].strip())
        for cgroup in (process_cgroup, *process_cgroup.parents):
            with suppress(OSError, ValueError):  # the quota "max" means unlimited
                quota, period = map(int, (root / "sys/fs/cgroup" / cgroup / "cpu.max").read_text().split())
                quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)


def get_cpu_stream_count() -> int:
    """The number of images that a model decodes or infers concurrently. Above 16, GIL contention dominates."""
    return min(get_usable_core_count(), 16)


def get_worker_count() -> int:
    """The thread count of `parallel_map`. It is at most 2 to bound memory; each task may use several cores."""
    return min(get_usable_core_count(), 2)


def parallel_map[Input, Output](function: Callable[[Input], Output], items: Iterable[Input]) -> Iterator[Output]:
    """An order-preserving `map` on a thread pool, with at most `get_worker_count() + 1` items in flight."""
    in_flight: deque[Future[Output]] = deque()
    with ThreadPoolExecutor(get_worker_count()) as pool:
        for item in items:
            in_flight.append(pool.submit(function, item))
            if len(in_flight) > get_worker_count():
                yield in_flight.popleft().result()
        while in_flight:
            yield in_flight.popleft().result()


def release_freed_memory() -> None:
    """Call `malloc_trim`. Without it, each thread's glibc arena retains that thread's peak allocation."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def has_saturating_int8() -> bool:
    """Whether this is an x86 CPU without VNNI, which sums pairs of INT8 products in 16 bits instead of 32."""
    return "sse2" in _get_flags() and not {"avx_vnni", "avx512_vnni"} & set(_get_flags())


def has_bfloat16() -> bool:
    return "avx512_bf16" in _get_flags()


def describe_cpu() -> str:
    """The model name, the usable core count and the SIMD extensions, for reports."""
    return f"{_get_model_name()}, {get_usable_core_count()} cores ({_format_simd_flags()})"


def get_cpu_model() -> str:
    """The model name with the SIMD extensions, since a hypervisor may report one name for several CPU generations."""
    return f"{_get_model_name()} ({_format_simd_flags()})"


@cache
def _read_cpuinfo() -> dict[str, str]:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    return {key.strip(): value.strip() for key, _, value in lines}


def _get_flags() -> list[str]:
    return _read_cpuinfo().get("flags", _read_cpuinfo().get("Features", "")).split()


def _get_model_name() -> str:
    return _read_cpuinfo().get("model name", platform.machine())


def _format_simd_flags() -> str:
    return " ".join(flag for flag in _SIMD_FLAGS if flag in _get_flags())
