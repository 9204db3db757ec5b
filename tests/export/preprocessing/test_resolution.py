"""The origin of each input setting: the options, the source's metadata or a model family, and never a guess."""

import logging

import numpy as np
import pytest
import torch
from torch import nn

import trtship
from tests import networks
from tests.export.preprocessing.onnx_classifier import infer_input_spec, write_classifier
from tests.synthetic_images import create_noise
from trtship.bundle import InputSpec, Resize
from trtship.bundle.input_spec import IMAGENET_MEAN, IMAGENET_STD
from trtship.errors import ExportError, OptionError
from trtship.export.options import Normalization
from trtship.export.samples import load_sample_inputs

UNIT, SYMMETRIC, NONE = ((0,) * 3, (1,) * 3), ((0.5,) * 3,) * 2, ((0,) * 3, (1 / 255,) * 3)
IMAGENET = IMAGENET_MEAN, IMAGENET_STD
NAMES = "{0: 'a', 1: 'b', 2: 'c', 3: 'd'}"


def normalize_as_imagenet(builder, name):
    mean, std = (np.reshape(values, (3, 1, 1)) for values in IMAGENET)
    return builder.add("Div", builder.add("Sub", name, mean), std)


def divide_by_255(builder, name):
    return builder.add("Div", name, 255.0)


@pytest.mark.parametrize("task", [None, "detect", "raw"])
def test_source_without_preprocessing_is_refused(tmp_path, task):
    for model in (write_classifier(tmp_path / "m.onnx"), networks.create_classifier()):
        with pytest.raises(ExportError, match=r"unknown.* --normalization imagenet .* unit .* symmetric .* none"):
            trtship.convert(model, tmp_path / "b", task=task, size=8 if model == tmp_path / "m.onnx" else 32)
    assert not (tmp_path / "b").exists()


@pytest.mark.parametrize(
    ("stem", "expected"),
    [
        (normalize_as_imagenet, "unit"),
        (divide_by_255, "none"),
        (lambda builder, name: builder.add("Sub", builder.add("Div", name, 127.5), 1.0), "none"),
    ],
)
def test_refusal_reports_normalization_inside_graph(tmp_path, caplog, stem, expected):
    path = write_classifier(tmp_path / "m.onnx", stem=stem)
    with pytest.raises(ExportError, match=rf"normalizes its own input .* suggests --normalization {expected}\."):
        infer_input_spec(path, tmp_path)
    infer_input_spec(path, tmp_path, normalization=expected)
    assert "suggests" not in caplog.text
    infer_input_spec(path, tmp_path, normalization="imagenet")
    assert f"suggests --normalization {expected} instead" in caplog.text


def test_refusal_reports_normalization_inside_module(tmp_path):
    module = networks.create_classifier()
    module.stem.register_forward_pre_hook(lambda _, arguments: arguments[0] * 2 - 1)
    with pytest.raises(ExportError, match=r"\(x \* 2 -1 before .* suggests --normalization unit"):
        infer_input_spec(module, tmp_path, size=16)


@pytest.mark.parametrize("normalization", [Normalization.IMAGENET, Normalization.UNIT])
def test_refusal_reports_batch_norm_statistics(tmp_path, normalization):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8, momentum=1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    mean, std = normalization.get_mean_std(3)
    module(torch.from_numpy(np.concatenate(load_sample_inputs(InputSpec(Resize.SQUASH, 24, 24, mean=mean, std=std)))))
    with pytest.raises(ExportError, match=f"running statistics suggest --normalization {normalization} "):
        infer_input_spec(module, tmp_path, size=16)


@pytest.mark.parametrize(
    ("metadata", "options", "expected", "channel_order"),
    [
        ({"Image.NominalPixelRange": "NominalRange_0_255", "Image.BitmapPixelFormat": "Bgr8"}, {}, NONE, "bgr"),
        ({"image.nominalpixelrange": "normalized_1_1"}, {}, SYMMETRIC, "rgb"),
        ({"mean": "[127.5, 127.5, 127.5]", "std": "127.5"}, {}, SYMMETRIC, "rgb"),
        ({"image_mean": str(IMAGENET_MEAN), "image_std": str(IMAGENET_STD)}, {}, IMAGENET, "rgb"),
        ({"mean": "0.5", "std": "0.5"}, {"normalization": "unit"}, UNIT, "rgb"),
        ({"mean": "0.5", "std": "1"}, {"mean": 0}, UNIT, "rgb"),
        ({}, {"normalization": "IMAGENET", "channel_order": "bgr"}, (IMAGENET_MEAN[::-1], IMAGENET_STD[::-1]), "bgr"),
        ({}, {"mean": IMAGENET_MEAN, "std": IMAGENET_STD, "channel_order": "bgr"}, IMAGENET, "bgr"),
    ],
)
def test_normalization_comes_from_options_then_metadata(tmp_path, metadata, options, expected, channel_order):
    input_spec = infer_input_spec(write_classifier(tmp_path / "m.onnx", metadata=metadata), tmp_path, **options)
    assert ((input_spec.mean, input_spec.std), input_spec.channel_order) == (expected, channel_order)


@pytest.mark.parametrize(
    ("metadata", "stem"),
    [
        ({"mean": "[0.5, 0.5]", "std": "0.5"}, None),
        ({"mean": "0.5", "std": "0"}, None),
        ({"mean": str(IMAGENET_MEAN), "std": str(IMAGENET_STD)}, normalize_as_imagenet),
        ({"stride": "1", "task": "classify"}, divide_by_255),
    ],
)
def test_invalid_or_contradicted_metadata_is_not_used(tmp_path, metadata, stem):
    with pytest.raises(ExportError, match="normalization is unknown"):
        infer_input_spec(write_classifier(tmp_path / "m.onnx", metadata=metadata, stem=stem), tmp_path)


@pytest.mark.parametrize(
    ("metadata", "size", "expected"),
    [
        ({"stride": "32", "names": NAMES}, 224, IMAGENET),
        ({"stride": "1", "names": NAMES, "task": "classify", "imgsz": "[32, 64]"}, (32, 64), UNIT),
        ({"stride": "1", "task": "classify", "imgsz": "48"}, 48, UNIT),
    ],
    ids=["yolov5", "ultralytics-rectangle", "ultralytics-square"],
)
def test_yolo_classifier_takes_whole_central_crop(tmp_path, metadata, size, expected):
    input_spec = infer_input_spec(
        write_classifier(tmp_path / "m.onnx", ("n", 3, "h", "w"), metadata=metadata), tmp_path
    )
    assert input_spec == InputSpec(Resize.CROP, size, size, mean=expected[0], std=expected[1])


def test_yolov5_classification_module_is_recognized(tmp_path):
    module = type("ClassificationModel", (nn.Module,), {"forward": lambda self, x: self.model(x)})()
    module.model = nn.Sequential(networks.create_classifier(), type("Classify", (nn.Identity,), {})())
    assert infer_input_spec(module, tmp_path, size=32) == InputSpec(Resize.CROP, 32, 32)


def test_rectangular_training_size_is_rounded_to_stride(tmp_path):
    checkpoint = {"model": networks.create_detector(), "opt": {"imgsz": [60, 96]}}
    path = networks.save_as_yolov5(checkpoint, tmp_path / "best.pt")
    assert infer_input_spec(path, tmp_path) == InputSpec.for_yolo((64, 96))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mean": 0.5}, "--mean was given without --std.* --std 1"),
        ({"std": 0.5}, "--std was given without --mean.* --mean 0"),
        ({"normalization": "unit", "std": 0.5}, "either --normalization, or --mean and --std"),
        ({"normalization": "caffe"}, "Use one of: imagenet, unit, symmetric, none"),
        ({"mean": (0.1, 0.2), "std": 1}, "mean must be one finite number, or one for each"),
        ({"mean": 0, "std": float("nan")}, "std must be one finite number"),
        ({"normalization": "unit", "pad_value": 0}, "require resize=letterbox"),
        *(({"size": size}, "as N or HxW") for size in (0, "8x", "8x8x3", 8.5, (8, 5000))),
    ],
)
def test_invalid_options_are_refused(tmp_path, options, message):
    with pytest.raises(OptionError, match=message):
        infer_input_spec(write_classifier(tmp_path / "m.onnx"), tmp_path, **options)


def test_grey_module_converts_with_one_mean_and_std(tmp_path):
    torch.manual_seed(0)
    module, pixels = nn.Sequential(nn.Conv2d(1, 4, 8), nn.Flatten()), create_noise(0, 8, 8)[..., [0, 0, 0]]
    bundle = trtship.convert(module, tmp_path / "b", size=8, mean=0.13, std=0.31)
    expected = module((torch.from_numpy(pixels[None, None, ..., 0]) / 255 - 0.13) / 0.31).softmax(1)[0].detach()
    result = trtship.load(bundle.path, precision="fp32", device="cpu").predict(pixels)
    np.testing.assert_allclose(result.confidence, expected[result.class_id], atol=1e-4)
    module.register_forward_pre_hook(lambda _, arguments: arguments[0].mean(1, keepdim=True))
    assert infer_input_spec(module, tmp_path, size=8, normalization="unit").channels == 3


@pytest.mark.parametrize(
    ("channels", "arguments", "expected"),
    [
        (1, "--mean 0.13 --std=0.31", "mean 0.13, std 0.31"),
        (1, "--mean 0.5 0.5 0.5 --std 0.5 0.5 0.5", "symmetric, mean 0.5, std 0.5"),
        (3, "--mean=-0.1 .2 3e-1 --std 0.5", "mean -0.1 0.2 0.3, std 0.5 0.5 0.5"),
    ],
)
def test_command_line_takes_one_or_three_values(cli, tmp_path, channels, arguments, expected):
    path = write_classifier(tmp_path / "m.onnx", (1, channels, 8, 8), channels=channels)
    status, _, stderr = cli("export", *arguments.split(), path, "-o", tmp_path / "b")
    assert status == 0 and f"normalization: {expected} (from --mean and --std)" in stderr


def test_summary_names_origin_of_each_setting(tmp_path, caplog):
    caplog.set_level(logging.INFO, "trtship")
    path = write_classifier(tmp_path / "m.onnx", metadata={"Image.BitmapPixelFormat": "Bgr8"})
    infer_input_spec(path, tmp_path, normalization="unit", resize="letterbox", pad_align="top-left")
    assert caplog.messages[-1].split("\n  ")[1:] == [
        "size: 8x8 (from the file's input shape)",
        "resize: letterbox, bilinear (from --resize)",
        "normalization: unit, mean 0 0 0, std 1 1 1 (from --normalization)",
        "channel order: bgr (from the file's metadata)",
        "padding: 114 (default), top-left (from --pad-align)",
    ]
