"""Trains the reference models and their ablations, and prints the results table of docs/training.md.

An interrupted run resumes. With any FILTER, only the experiments whose names contain one are run.

python -m benchmarks.ablation OUTPUT_DIRECTORY [FILTER...]
"""

import logging
import statistics
import sys
from pathlib import Path
from typing import Any, NamedTuple

import trtship
from tests.conftest import DATA_DIRECTORY


class AblationExperiment(NamedTuple):
    name: str
    architecture: str
    seed_count: int
    options: dict[str, Any]  # keyword arguments for `trtship.train`


CLASSIFIER_OPTIONS: dict[str, Any] = {"dataset": DATA_DIRECTORY / "hymenoptera", "epochs": 3}
DETECTOR_OPTIONS: dict[str, Any] = {"dataset": DATA_DIRECTORY / "fire_voc", "epochs": 40}
COCO_WEIGHTS = {"weights": DATA_DIRECTORY / "weights/yolov5n.pt"}
RANDOM_WEIGHTS = {"pretrained": False}
SGD_OPTIMIZER = {"optimizer": "sgd"}
EXPERIMENTS = [
    AblationExperiment("se-resnet50", "se-resnet50", 3, CLASSIFIER_OPTIONS),
    AblationExperiment("resnet50", "resnet50", 3, CLASSIFIER_OPTIONS),
    AblationExperiment("se-resnet50-random", "se-resnet50", 3, CLASSIFIER_OPTIONS | RANDOM_WEIGHTS),
    AblationExperiment("se-resnet50-sgd", "se-resnet50", 3, CLASSIFIER_OPTIONS | SGD_OPTIMIZER),
    AblationExperiment("swin", "swin-yolov5", 1, DETECTOR_OPTIONS),
    AblationExperiment("yolov5n", "yolov5n", 3, DETECTOR_OPTIONS | COCO_WEIGHTS),
    AblationExperiment("yolov5n-sgd", "yolov5n", 3, DETECTOR_OPTIONS | COCO_WEIGHTS | SGD_OPTIMIZER),
    AblationExperiment("yolov5n-random", "yolov5n", 1, DETECTOR_OPTIONS | RANDOM_WEIGHTS),
]


def main(output_directory: str, *name_filters: str) -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    for name, architecture, seed_count, options in EXPERIMENTS:
        if name_filters and not any(name_filter in name for name_filter in name_filters):
            continue
        results = []
        for seed in range(seed_count):
            checkpoint_path = Path(output_directory, f"{name}.{seed}.safetensors")
            results.append(trtship.train(architecture, output=checkpoint_path, seed=seed, **options))
        for metric in results[0].scores:
            values = [result.scores[metric] for result in results]
            per_seed_values = ", ".join(f"{value:.1f}" for value in values)
            print(f"| {name} | {metric} | {statistics.fmean(values):.1f} | {per_seed_values} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
