"""Recommending a backend and a precision from a benchmark's results."""

from collections.abc import Sequence

from trtship.benchmarks.accuracy import compute_accuracy_drop, get_accuracy_budget
from trtship.benchmarks.report import BenchmarkResult, Recommendation
from trtship.bundle import Manifest, Precision
from trtship.evaluation.tasks import get_metric_name
from trtship.runtime.backends.devices import DeviceKind
from trtship.timing import NOISE_RATIO


def recommend_config(results: Sequence[BenchmarkResult], manifest: Manifest) -> Recommendation:
    """Select the lowest latency that meets the accuracy budget. Within `NOISE_RATIO`, the higher precision wins."""
    candidates = sorted((result for result in results if result.is_deployable), key=lambda result: result.latency_ms)
    rejection_reasons = {result.name: _get_rejection_reason(result, results, manifest) for result in candidates}
    accepted = [result for result in candidates if not rejection_reasons[result.name]]
    tied = [result for result in accepted if NOISE_RATIO * result.latency_ms <= accepted[0].latency_ms]
    best = min(tied, key=lambda result: list(Precision).index(result.precision), default=None)
    notes = [
        f"Rejected {result.name} ({result.latency_ms:.2f} ms): {rejection_reasons[result.name]}"
        for result in candidates
        if rejection_reasons[result.name] and (best is None or result.latency_ms < best.latency_ms)
    ]
    notes += list_slow_int8_notes(results)
    if best is None:
        return Recommendation(None, None, "No benchmarked configuration meets the accuracy budget.", notes)
    if Precision.INT8 not in manifest.precisions:
        notes.append("The bundle has no INT8 model, which is often faster. Run: trtship calibrate BUNDLE IMAGES")
    reasons = [_describe_speed(best), _describe_accuracy(best, results, manifest), *notes]
    return Recommendation(best.backend, best.precision, f"Serve {best.precision} on {best.backend}.", reasons)


def list_slow_int8_notes(results: Sequence[BenchmarkResult]) -> list[str]:
    """Return a note for each backend whose INT8 network is no faster than its fastest floating-point network."""
    network_ms = {(result.backend, result.precision): result.network[1].p50_ms for result in results if result.network}
    notes = []
    for (backend, precision), int8_ms in network_ms.items():
        float_precisions = [other for other in (Precision.FP16, Precision.FP32) if (backend, other) in network_ms]
        if precision != Precision.INT8 or not float_precisions:
            continue
        fastest = min(float_precisions, key=lambda other: network_ms[backend, other])
        if int8_ms > NOISE_RATIO * network_ms[backend, fastest]:
            notes.append(
                f"On {backend}, int8 is no faster than {fastest}: "
                f"network latency {int8_ms:.2f} ms vs. {network_ms[backend, fastest]:.2f} ms."
            )
    return notes


def _get_rejection_reason(
    result: BenchmarkResult, results: Sequence[BenchmarkResult], manifest: Manifest
) -> str | None:
    drop, budget = compute_accuracy_drop(result, results, manifest), get_accuracy_budget(manifest)
    if drop and drop.is_measured and round(drop.points, 6) > budget:
        metric = get_metric_name(manifest.description.task)
        return f"its {metric} drop of {drop.points:.2f} points exceeds the budget of {budget:g}."
    if result.precision not in manifest.get_allowed_precisions(result.backend, on_gpu=result.device != DeviceKind.CPU):
        check = manifest.find_check(result.backend, result.precision)
        return f"it failed the bundle's accuracy check: {check.refusal}" if check else "it has no accuracy check."
    return None


def _describe_speed(result: BenchmarkResult) -> str:
    batch_size, timing = max(result.end_to_end.items(), key=lambda item: item[1].images_per_second)
    speedup = f" ({result.speedup:.1f}x speedup over eager PyTorch FP32)" if result.speedup else ""
    return (
        f"Median end-to-end latency is {result.latency_ms:.2f} ms at batch size 1{speedup}. "
        f"Peak throughput is {timing.images_per_second:.0f} images/s at batch size {batch_size}."
    )


def _describe_accuracy(result: BenchmarkResult, results: Sequence[BenchmarkResult], manifest: Manifest) -> str:
    drop, metric = compute_accuracy_drop(result, results, manifest), get_metric_name(manifest.description.task)
    budget = get_accuracy_budget(manifest)
    if drop and drop.is_measured:
        return (
            f"Accuracy is {result.accuracy:.2f} {metric}, "
            f"a drop of {drop.points:z.2f} points from FP32 (budget {budget:g})."
        )
    if result.precision == Precision.FP32:
        return "FP32 matches the source model, so it has no accuracy drop."
    if not (check := manifest.find_check(result.backend, result.precision)):
        return "Its accuracy drop is unknown. Pass --data DATASET to measure it."
    return (
        f"The bundle's accuracy check {'estimated' if check.fp32 is None else 'measured'} a drop of "
        f"{check.drop:z.2f} points ({metric}) on {check.images} images (95% confidence interval {check.low:z.2f} to "
        f"{check.high:z.2f}, budget {budget:g}). Pass --data DATASET to measure it on this machine."
    )
