"""Checks each precision against the accuracy budget on each backend, and sets the bundle's default precision."""

import logging

from msgspec.structs import replace

from trtship.bundle import AccuracyCheck, Bundle, BundleWriter, Precision, QuantizationTarget, Verdict
from trtship.errors import BudgetError
from trtship.evaluation.checks.backends import load_bundle_for_check
from trtship.evaluation.checks.budget import AccuracyBudget
from trtship.evaluation.checks.changes import log_replaced_check
from trtship.evaluation.checks.validation_set import ValidationSet
from trtship.evaluation.checks.verdicts import apply_budget, judge_check
from trtship.evaluation.comparison import LabelledReference, UnlabelledReference
from trtship.evaluation.data_loader import CalibrationDataLoader, cache_inputs
from trtship.evaluation.inference import predict_all
from trtship.evaluation.scoring import SCORING_OPTIONS
from trtship.evaluation.tasks import get_metric_name
from trtship.runtime.backends.execution_config import Backend
from trtship.runtime.backends.speed import record_timings
from trtship.runtime.loading import open_model

log = logging.getLogger(__name__)


def validate_accuracy(writer: BundleWriter, validation_set: ValidationSet, budget: AccuracyBudget) -> None:
    """Run the accuracy checks, and store them and the resulting default precision in `writer.manifest`.

    A simulated check does not replace an earlier check that ran on the real backend. That check is judged again, so
    that the whole bundle has one budget.
    """
    previous_checks = {(check.backend, check.precision): check for check in writer.manifest.checks}
    has_int8 = Precision.INT8 in writer.manifest.precisions
    variants = [(QuantizationTarget.TENSORRT, Precision.FP16)] if Precision.FP16 in writer.manifest.precisions else []
    if has_int8:
        variants += [(target, Precision.INT8) for target in QuantizationTarget]
    if not variants:
        reasons = (f" {name.upper()} was omitted: {text}" for name, text in writer.manifest.omitted_precisions.items())
        log.warning("The bundle has only FP32, so there is no reduced precision to check.%s", "".join(reasons))
        return

    checks = []
    image_paths = [*validation_set.images, *validation_set.reference_only_images]
    with cache_inputs(image_paths, writer.manifest.description.preprocessing) as loader:
        validator = _AccuracyValidator(writer, validation_set, loader, budget)
        for variant in variants:
            check = validator.run_check(*variant)
            previous_check = previous_checks.get(variant)
            checks.append(_select_check(writer, previous_check, check) if previous_check else check)

    rejected = {check.precision for check in checks if check.refusal}
    default = next(precision for precision in reversed(writer.manifest.precisions) if precision not in rejected)
    writer.manifest = replace(writer.manifest, checks=tuple(checks), default_precision=default)
    if has_int8:
        for backend in (Backend.ONNXRUNTIME, Backend.OPENVINO):
            record_timings(writer, backend, gpu=None)


def _select_check(bundle: Bundle, previous_check: AccuracyCheck, new_check: AccuracyCheck) -> AccuracyCheck:
    """Return the check to store, and log how it differs from `previous_check`."""
    check = new_check
    if new_check.simulated and not previous_check.simulated:
        check = apply_budget(previous_check, new_check.budget, bundle.read_calibration_record())
        log.info(
            "%s on %s can only be simulated here, so its measurement from %s is kept, and judged against the budget %g",
            check.precision.upper(),
            check.backend,
            check.ran_on,
            check.budget,
        )
    log_replaced_check(previous_check, check)
    return check


def report_checks(bundle: Bundle, budget: AccuracyBudget) -> Bundle:
    """Log each rejected precision with its reason, and return `bundle`.

    Raises BudgetError if `budget.max_drop` is set, and either a check missed it or every backend rejected the lowest
    precision.
    """
    checks = bundle.manifest.checks
    for check in checks:
        if check.refusal:
            log.warning("%s is not the default on %s: %s", check.precision.upper(), check.backend, check.refusal)
    missed_checks = [check for check in checks if check.verdict == Verdict.MISSED]
    if missed_checks:
        log.info("To find the layers where the outputs diverge, run: %s", bundle.format_command("diagnose", "IMAGES"))
    lowest_precision_checks = [check for check in checks if check.precision == checks[-1].precision]
    is_rejected_everywhere = all(check.refusal for check in lowest_precision_checks)
    failed_checks = missed_checks or (lowest_precision_checks if is_rejected_everywhere else [])
    if failed_checks and budget.max_drop is not None:
        variants = ", ".join(f"{check.precision} on {check.backend}" for check in failed_checks)
        raise BudgetError(
            f"--max-drop {budget.max_drop:g} was missed, or could not be confirmed, for {variants}. "
            "The bundle was written, and defaults to a higher precision.",
            remedy="Increase --max-drop, or calibrate on more images that are representative of the deployment.",
        )
    return bundle


class _AccuracyValidator:
    """Runs FP32 once on the validation set, and compares each backend and precision with it."""

    def __init__(
        self, bundle: Bundle, validation_set: ValidationSet, loader: CalibrationDataLoader, budget: AccuracyBudget
    ) -> None:
        spec = bundle.manifest.description
        self._bundle, self._validation_set = bundle, validation_set
        self._loader = loader.take_first(len(validation_set.images))
        self._metric_name = get_metric_name(spec.task)
        self._max_drop, self._confidence = budget.resolve_defaults(spec.task)
        self._labelled_reference = None
        with open_model(bundle, Precision.FP32, device="cpu", exact=True) as model:
            outputs = loader.run_model(model, "Running FP32")
            self._unlabelled_reference = UnlabelledReference(spec, outputs, self._confidence)
            if dataset := validation_set.dataset:
                results = predict_all(model, dataset.images, SCORING_OPTIONS, "Scoring FP32")
                self._labelled_reference = LabelledReference(dataset, results, self._confidence)

    def run_check(self, target: QuantizationTarget, precision: Precision) -> AccuracyCheck:
        """Measure the drop against the ground truth if there is any, and otherwise use the label-free estimate."""
        checked_model = load_bundle_for_check(self._bundle, target, precision)
        progress_label = f"Checking {precision} for {target}"
        with checked_model.model as model:
            comparison = self._unlabelled_reference.compare(self._loader.run_model(model, progress_label))
            drop, recall_ratio = comparison.drop, comparison.recall_ratio
            if reference := self._labelled_reference:
                results = predict_all(model, reference.dataset.images, SCORING_OPTIONS, progress_label)
                drop, recall_ratio = reference.compare(results)
        check = AccuracyCheck(
            backend=target,
            precision=precision,
            ran_on=checked_model.environment,
            simulated=checked_model.simulated,
            metric=self._metric_name,
            images=drop.image_count,
            left_out=len(self._validation_set.excluded_duplicates),
            fp32=self._labelled_reference.accuracy if self._labelled_reference else None,
            budget=float(self._max_drop),
            drop=drop.value,
            low=drop.low,
            high=drop.high,
            estimate=comparison.drop.value,
            verdict=Verdict.INCONCLUSIVE,
            images_needed=None,
            confidence=self._confidence,
            scores=comparison.score_ratio,
            recall=recall_ratio.value if recall_ratio else None,
            agreement=comparison.agreement,
            refusal=None,
        )
        return judge_check(
            check,
            max_recall_ratio=recall_ratio.high if recall_ratio else None,
            is_held_out=self._validation_set.is_held_out,
        )
