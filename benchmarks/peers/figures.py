"""Benchmark YOLOv5n and ResNet50 on every backend and precision of this machine, and print Markdown tables.

    python -m benchmarks.peers.figures DATA_DIRECTORY OUTPUT_DIRECTORY

Each model's bundle, HTML report and JSON report are written to OUTPUT_DIRECTORY.
"""

import argparse
import json
from pathlib import Path

import trtship
from trtship.benchmarks.report import BenchmarkReport
from trtship.engines.builder import build
from trtship.engines.targets import can_build_locally


def print_table(model_name: str, report: BenchmarkReport) -> None:
    batch_size = max(report.settings["batch_sizes"])
    print(f"\n{'; '.join(report.hardware[key] for key in ('gpu', 'cpu') if key in report.hardware)}\n")
    headings = (model_name, "p50 ms", "p99", "Speedup", "Network p50", f"Images/s, batch {batch_size}", "MiB")
    print(f"| {' | '.join(headings)} | {report.metric} |\n|---|{'---:|' * len(headings)}")
    for row in report.rows:
        single, batched, network = row.end_to_end.get(1), row.end_to_end.get(batch_size), row.network.get(1)
        cells = (
            single and f"{single.p50_ms:.2f}",
            single and f"{single.p99_ms:.2f}",
            row.speedup and f"{row.speedup:.2f}",
            network and f"{network.p50_ms:.2f}",
            batched and f"{batched.images_per_second:.0f}",
            row.memory and f"{row.memory.host_mib:.0f}",
            row.accuracy and f"{row.accuracy:.2f}",
        )
        print(f"| {row.name} | {' | '.join(str(cell or '') for cell in cells)} |")
    print("", report.recommendation.headline, *report.recommendation.reasons, *report.notes, sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    arguments = parser.parse_args()
    data_directory, output_directory = arguments.data_directory, arguments.output_directory
    for name, model, calibration_images, dataset, timed_images in (
        ("yolov5n", data_directory / "weights/yolov5n.pt", "coco128/images/train2017", "coco", "coco/val2017"),
        # The labelled ImageNet images are already downscaled, so timing them would understate the decoding time.
        ("resnet50", "timm/resnet50.a1_in1k", "imagenet/calibration", "imagenet", "imagenet/calibration"),
    ):
        bundle_path = output_directory / f"{name}.bundle"
        trtship.convert(model, bundle_path, calibration=data_directory / calibration_images)
        if can_build_locally():
            build(bundle_path, precision="fp32")
        report = trtship.bench(
            bundle_path,
            data=data_directory / dataset,
            images=data_directory / timed_images,
            report=output_directory / f"{name}.html",
        )
        (output_directory / f"{name}.json").write_text(json.dumps(report.to_dict(), indent=1))
        print_table(name, report)


if __name__ == "__main__":
    main()
