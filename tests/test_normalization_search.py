"""Selecting the normalization and the channel order by accuracy on `data`."""

import logging
from functools import partial

import numpy as np
import pytest
from PIL import Image

import trtship
from tests.export.preprocessing.onnx_classifier import write_graph
from tests.networks import GraphBuilder
from trtship.bundle.input_spec import IMAGENET_MEAN
from trtship.errors import ExportError
from trtship.export.export_source import open_source
from trtship.export.options import ExportOptions, Normalization
from trtship.normalization_search import measure_normalization

COLOURS = np.random.default_rng(0).integers(0, 256, (12, 3), np.uint8)
LABELS = [f"colour{index}" for index in range(len(COLOURS))]


def write_colour_classifier(path, mean, std, channel_step=1):
    """Write a nearest-centroid classifier of `COLOURS`, which is only accurate with this preprocessing."""
    builder, centroids = GraphBuilder(), (COLOURS[:, ::channel_step] / 255 - mean) / std
    colour = builder.add("Flatten", builder.add("GlobalAveragePool", "input"))
    gain = np.mean(std) ** 2
    logits = builder.add("Gemm", colour, 2 * gain * centroids.T, -gain * (centroids**2).sum(axis=1))
    return write_graph(path, builder, logits, ("n", 3, 8, 8))


def write_colour_dataset(directory, images_per_class):
    for label, colour in zip(LABELS, COLOURS, strict=True):
        (directory / label).mkdir(parents=True)
        for index in range(images_per_class):
            Image.new("RGB", (8 + index, 8), tuple(colour.tolist())).save(directory / label / f"{index}.png")
    return directory


@pytest.mark.parametrize(
    ("mean_std", "channel_order"),
    [
        (Normalization.IMAGENET.get_mean_std(3), "rgb"),
        (Normalization.NONE.get_mean_std(3), "bgr"),
        ((IMAGENET_MEAN[::-1], (1 / 255,) * 3), "bgr"),
    ],
    ids=["imagenet", "none-bgr", "caffe"],
)
def test_clearly_most_accurate_preprocessing_is_selected(tmp_path, caplog, mean_std, channel_order):
    caplog.set_level(logging.INFO, "trtship")
    path = write_colour_classifier(tmp_path / "m.onnx", *mean_std, channel_step=-1 if channel_order == "bgr" else 1)
    selector = partial(measure_normalization, dataset_path=write_colour_dataset(tmp_path / "data", 8))
    source = open_source(path, tmp_path / "b", ExportOptions(labels=LABELS), selector)
    input_spec = source.manifest.description.preprocessing
    assert ((input_spec.mean, input_spec.std), input_spec.channel_order) == (mean_std, channel_order)
    assert "(measured on --data)" in caplog.text and "uses these images too" in caplog.text


def test_resize_default_is_replaced_if_squash_is_clearly_more_accurate(tmp_path, caplog):
    caplog.set_level(logging.INFO, "trtship")
    path = write_colour_classifier(tmp_path / "m.onnx", *Normalization.UNIT.get_mean_std(3))
    for image_path in write_colour_dataset(tmp_path / "data", 8).glob("*/[0-3].png"):
        banner = Image.open(image_path).resize((400, 16))
        banner.paste((128, 128, 128), (192, 0, 208, 16))  # hides the colour from a centre crop
        banner.save(image_path)
    bundle = trtship.convert(path, tmp_path / "b", data=tmp_path / "data", labels=LABELS)
    assert bundle.manifest.checks[0].fp32 == 100 and "resize: squash, bilinear (measured on --data)" in caplog.text


def test_inconclusive_measurement_is_refused_with_scores(tmp_path):
    path = write_colour_classifier(tmp_path / "m.onnx", *Normalization.SYMMETRIC.get_mean_std(3))
    options = {"data": write_colour_dataset(tmp_path / "data", 1), "labels": LABELS}
    with pytest.raises(
        ExportError, match=r"(?s)no choice is clearly .*100\.0 top-1 on +12 images: --normalization sym"
    ):
        trtship.convert(path, tmp_path / "b", **options)
    assert not (tmp_path / "b").exists()
    assert trtship.convert(path, tmp_path / "b", normalization="symmetric", **options).manifest.checks[0].fp32 == 100
