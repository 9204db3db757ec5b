"""The width, the legends and the values of the text reports, on data with long names and every optional column."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from rich.cells import cell_len

from tests.networks import HEAD
from trtship.bundle import (
    AccuracyCheck,
    Engine,
    FileRecord,
    InputSpec,
    Manifest,
    ModelSpec,
    Precision,
    QuantizationTarget,
    SourceRecord,
    Verdict,
    get_model_filename,
)
from trtship.bundle.calibration_record import CalibrationRecord, QuantizedGraphRecord
from trtship.bundle.manifest import Verification
from trtship.cli.tables.benchmark import print_benchmark
from trtship.cli.tables.demo import print_predictions
from trtship.cli.tables.diagnosis import print_stage_comparisons
from trtship.cli.tables.doctor import print_findings
from trtship.cli.tables.evaluation import print_evaluation
from trtship.cli.tables.inspection import print_inspection
from trtship.cli.tables.rendering import TableColumn, print_table
from trtship.doctor import ComponentState, Finding
from trtship.evaluation.diagnosis import StageComparison
from trtship.graphs.compare import LayerMismatch
from trtship.inspection import BundleInspection
from trtship.timing import Timing

GPU_NAME = "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition"
CPU_NAME = "Intel(R) Xeon(R) Platinum 8481C CPU @ 2.70GHz, 208 cores (avx2 avx512f avx512_vnni avx512_bf16 amx_int8)"
IMAGENET_LABEL = "great white shark, white shark, man-eater, man-eating shark, Carcharodon carcharias"
LABELS = (IMAGENET_LABEL, "消防車" * 20, *(f"traffic light {index}" for index in range(78)))
CPU_RUNNERS = ["pytorch fp32", "onnxruntime fp16 (emulated)", "openvino int8"]
GPU_RUNNERS = ["pytorch fp32", "pytorch in our pipeline fp16", "tensorrt int8"]


def create_accuracy_check(target, precision, drop):
    return AccuracyCheck(
        backend=target,
        precision=precision,
        ran_on=GPU_NAME,
        simulated=target == QuantizationTarget.TENSORRT,
        metric="mAP50-95",
        images=50_000,
        left_out=0,
        fp32=None,
        budget=0.25,
        drop=drop,
        low=-10.25,
        high=20.75,
        estimate=drop,
        verdict=Verdict.INCONCLUSIVE,
        images_needed=125_000,
        confidence=0.25,
        scores=1.002,
        recall=1.004,
        agreement=0.955,
        refusal=None,
    )


def print_sample_inspection():
    engine = Engine(Precision.INT8, "tensorrt_rtx", "1.7.1.116", 120, 256)
    files = {engine.file: FileRecord("0", 1_234_500_000, None, engine, verification=Verification(GPU_NAME, 0.01))}
    graphs = {}
    for target in QuantizationTarget:
        filename = get_model_filename(Precision.INT8, target)
        files[filename] = FileRecord("0", 2_200_000, None, None)
        graphs[target] = QuantizedGraphRecord(filename, 0.87, excluded_layers=("conv",) * 12)
    checks = (
        create_accuracy_check(QuantizationTarget.TENSORRT, Precision.FP16, -0.12),
        *(create_accuracy_check(target, Precision.INT8, 12.34) for target in QuantizationTarget),
    )
    source = SourceRecord("../" + "checkpoints/" * 10 + "yolov5n.pt", None)
    manifest = Manifest(ModelSpec(LABELS, InputSpec.for_yolo(640), HEAD), source, files, checks=checks)
    defaults = dict.fromkeys(QuantizationTarget, Precision.INT8)
    print_inspection(BundleInspection(manifest, CalibrationRecord("auto", graphs), defaults, {engine.file: "corrupt"}))


def print_sample_evaluation():
    point = SimpleNamespace(confidence=0.1234, precision=100.0, recall=100.0)
    class_metrics = dict.fromkeys(("precision", "recall", "ap50", "ap50_95"), 100.0)
    evaluation = SimpleNamespace(
        model="onnxruntime fp16 on cpu (emulated)",
        labels=LABELS,
        images=5000,
        confidence=0.25,
        metrics=dict.fromkeys(("mAP50-95", "mAP50", "precision", "recall"), 100.0),
        classes=[
            SimpleNamespace(label=label, objects=262_465, for_precision=None, for_recall=point, **class_metrics)
            for label in LABELS
        ],
        confusion=[SimpleNamespace(truth=0, predicted=class_id, count=123_456) for class_id in (0, 1, None)],
    )
    print_evaluation(evaluation, min_precision=0.99, min_recall=0.9)


def print_sample_benchmark(runner_names, latency_ms, gpu_mib=None, batch_sizes=(1, 4, 8)):
    """Print a benchmark whose three rows have accuracy changes of 0, +0.25 and -1.5 points."""
    timings = dict.fromkeys(batch_sizes, Timing(12_345, latency_ms, latency_ms, latency_ms, 8000 / latency_ms))
    rows = [
        SimpleNamespace(
            name=name,
            end_to_end=timings,
            network=timings,
            speedup=123.45,
            memory=SimpleNamespace(host_mib=12_345, gpu_mib=gpu_mib),
            accuracy=30 + accuracy_change,
            accuracy_change=accuracy_change,
        )
        for name, accuracy_change in zip(runner_names, (0.0, 0.25, -1.5), strict=True)
    ]
    report = SimpleNamespace(
        rows=rows,
        metric="mAP50-95",
        scored_images=5000,
        recommendation=SimpleNamespace(headline="Serve tensorrt int8.", reasons=["A long reason. " * 12]),
        notes=["A long note. " * 7 + "Run: pip install '.[rtx]' (in the trtship checkout)"],
        hardware={"cpu": CPU_NAME, "system": "Linux", "gpu": f"{GPU_NAME}, sm120, driver for CUDA 13.1"},
        settings={"batch_sizes": batch_sizes},
        regressions=[],
    )
    print_benchmark(report)


def print_sample_diagnosis():
    layers = [LayerMismatch(f"model.24.m.{index}.cv2.conv", "Conv", 0.5) for index in range(5)]
    subject, reference = "onnxruntime fp16 on cpu (emulated)", "model.fp16.onnxruntime.onnx"
    print_stage_comparisons(
        [StageComparison("engine", subject, reference, error, 0.1, True, layers) for error in (None, 12.34567)]
    )


def print_sample_findings():
    print_findings(
        [
            Finding("CPU", ComponentState.OK, CPU_NAME),
            Finding("GPU", ComponentState.OK, "; ".join([f"{GPU_NAME}, sm120, 96 GiB"] * 4)),
            Finding("tensorrt_rtx", ComponentState.PROBLEM, "Failed to load: /" + "lib/" * 40, "Run: pip install x"),
        ]
    )


def print_sample_predictions():
    result = SimpleNamespace(labels=["German short-haired pointer, pointer"], confidence=[0.987])
    names = ["eager PyTorch", "openvino fp32 on cpu", "onnxruntime fp16 on cpu (emulated)", "openvino int8 on cpu"]
    predictions = {name: [result] for name in names}
    print_predictions(SimpleNamespace(image_paths=[Path("motorcycle_left.png")], predictions=predictions))


REPORT_PRINTERS = {
    "inspect": print_sample_inspection,
    "evaluate": print_sample_evaluation,
    "bench-cpu": lambda: print_sample_benchmark(CPU_RUNNERS, 12_345.67),
    "bench-gpu": lambda: print_sample_benchmark(GPU_RUNNERS, 0.25, gpu_mib=12_345),
    "diagnose": print_sample_diagnosis,
    "doctor": print_sample_findings,
    "demo": print_sample_predictions,
}


def parse_tables(output):
    """Return (columns, legend) for each table. `columns` maps a heading to its cells, with one cell for each line."""
    blocks, tables = output.split("\n\n"), []
    for block_index, block in enumerate(blocks):
        _, *lines = block.strip("\n").splitlines() or [""]
        rule_index = next((index for index, line in enumerate(lines) if re.fullmatch(r"-[- ]+", line)), None)
        if rule_index is None:
            continue
        columns = {}
        for match in re.finditer("-+", lines[rule_index]):
            cells = [line[match.start() : match.end()].strip() for line in lines]
            columns[" ".join(cells[:rule_index]).strip()] = cells[rule_index + 1 :]
        tables.append((columns, " ".join(blocks[block_index + 1].split())))
    return tables


@pytest.mark.parametrize("print_report", REPORT_PRINTERS.values(), ids=REPORT_PRINTERS)
def test_report_fits_100_columns_without_splitting_tables(print_report, capsys):
    print_report()
    output = capsys.readouterr().out
    assert max(map(cell_len, output.splitlines())) <= 100
    assert "(continued)" not in output


@pytest.mark.parametrize("print_report", REPORT_PRINTERS.values(), ids=REPORT_PRINTERS)
def test_legend_explains_every_column(print_report, capsys):
    print_report()
    tables = parse_tables(capsys.readouterr().out)
    assert tables
    for columns, legend in tables:
        for heading in columns:
            assert re.search(rf"(^|[.,] ){re.escape(heading)}(, [^:]+)?: \w", legend), (heading, legend)


def test_benchmark_drop_is_positive_when_accuracy_is_lower(capsys):
    print_sample_benchmark(CPU_RUNNERS, 10)
    columns, _ = parse_tables(capsys.readouterr().out)[-1]
    assert (columns["mAP50-95"], columns["drop"]) == (["30.00", "30.25", "28.50"], ["0.00", "-0.25", "1.50"])


def test_inspection_prints_drops_and_excluded_layers(capsys):
    print_sample_inspection()
    (files, _), (checks, legend), _ = parse_tables(capsys.readouterr().out)
    assert [cell for cell in checks["drop"] if cell] == ["-0.12", "12.34", "12.34", "12.34"]
    assert "Positive is worse" in legend and "estimated" in legend
    assert "inconclusive (needs about 125,000 images)" in " ".join(checks["verdict"])
    assert files["details"][-3:] == [f"87% INT8, 12 layers kept in {name}" for name in ("FP16", "FP32", "FP32")]
    assert GPU_NAME in " ".join(files["details"])


def test_benchmark_splits_wide_throughput_table_without_truncating_values(capsys):
    batch_sizes = (1, 2, 4, 8, 16, 32, 64, 128)
    print_sample_benchmark(GPU_RUNNERS, 0.25, batch_sizes=batch_sizes)
    output = capsys.readouterr().out
    assert max(map(cell_len, output.splitlines())) <= 100 and "(continued)" in output
    assert output.split().count("32000.0") == 2 * len(batch_sizes) * len(GPU_RUNNERS)


def test_benchmark_prints_commands_on_one_line(capsys):
    print_sample_benchmark(CPU_RUNNERS, 10)
    assert "  Run: pip install '.[rtx]' (in the trtship checkout)" in capsys.readouterr().out.splitlines()


def test_evaluation_prints_threshold_column_when_no_class_reaches_the_target(capsys):
    print_sample_evaluation()
    columns, _ = parse_tables(capsys.readouterr().out)[1]
    assert (columns["for precision"][0], columns["for recall"][0]) == ("unreachable", "0.1234 (P 100, R 100)")


def test_print_table_omits_empty_columns_and_escapes_control_characters(capsys):
    columns = [TableColumn("name", "A name.", ["\x1b[2J"], is_numeric=False), TableColumn("size", "A size.", [""])]
    print_table("Title", columns)
    assert capsys.readouterr().out == "\nTitle\nname\n-------\n\\x1b[2J\n\n  name: A name.\n"
