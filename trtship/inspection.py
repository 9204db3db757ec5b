"""A bundle's contents, and the integrity of each of its files."""

from dataclasses import dataclass
from typing import Any

from msgspec import to_builtins

from trtship.bundle import Bundle, Manifest, Precision, QuantizationTarget
from trtship.bundle.calibration_record import CalibrationRecord
from trtship.runtime.backends.speed import get_recorded_default
from trtship.types import StrPath


@dataclass(frozen=True)
class BundleInspection:
    manifest: Manifest
    calibration: CalibrationRecord | None
    default_precisions: dict[QuantizationTarget, Precision]  # what `precision="auto"` selects on each backend
    integrity_errors: dict[str, str]  # the error message of each file that failed verification, by file name

    def to_dict(self) -> dict[str, Any]:
        """Return the output of `inspect --json`."""
        manifest, spec = self.manifest, self.manifest.description
        return {
            "task": spec.task,
            "source": manifest.source.model,
            "labels": spec.labels,
            "preprocessing": to_builtins(spec.preprocessing),
            "outputs": spec.outputs,
            "precisions": manifest.precisions,
            "omitted_precisions": manifest.omitted_precisions,
            "fp32_nodes": manifest.fp32_nodes,
            "default_precision": manifest.default_precision,
            "defaults": self.default_precisions,
            "checks": to_builtins(manifest.checks),
            "calibration": _summarize_calibration(self.calibration) if self.calibration else None,
            "files": {
                filename: {**to_builtins(record), "problem": self.integrity_errors.get(filename)}
                for filename, record in manifest.files.items()
            },
        }


def inspect_bundle(bundle_path: StrPath) -> BundleInspection:
    """Read the manifest and verify every file against it. Raises BundleError if the manifest cannot be read."""
    bundle = Bundle.open(bundle_path)
    manifest = bundle.manifest
    return BundleInspection(
        manifest,
        bundle.read_calibration_record(),
        {target: get_recorded_default(manifest, target) for target in QuantizationTarget},
        {filename: error for filename in manifest.files if (error := bundle.get_integrity_error(filename))},
    )


def _summarize_calibration(record: CalibrationRecord) -> dict[str, Any]:
    """Return `record` under its JSON keys, with a count in place of each per-image collection."""
    return {
        "method": record.method,
        "forms": to_builtins(record.graphs),
        "seed": record.seed,
        "images": len(record.images),
        "held_out": len(record.held_out),
        "skipped": len(record.skipped),
        "searched_on": len(record.search_image_hashes),
        "overlap": len(record.duplicate_images),
    }
