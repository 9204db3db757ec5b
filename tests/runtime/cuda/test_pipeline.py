"""The CUDA pipeline's graphs, copies and memory, as the test driver counts them."""

import gc

import numpy as np
import pytest

from tests.doubles.driver import read_counters
from tests.networks import HEAD
from tests.runtime.cuda.scripted_network import create_model, open_pipeline, preprocess_pixels
from tests.synthetic_images import create_noise, encode_image
from trtship.bundle import InputSpec, ModelSpec
from trtship.runtime.cuda.slot import list_buckets
from trtship.runtime.imaging.decoding import Decoder
from trtship.runtime.results import PredictOptions

DETECTOR_SPEC = ModelSpec(("a", "b", "c"), InputSpec.for_yolo(32), HEAD)
PIXELS = create_noise(0, 40, 30)
JPEG = encode_image(PIXELS, "JPEG")

pytestmark = pytest.mark.test_driver


@pytest.mark.parametrize(("max_batch", "buckets"), [(1, [1]), (12, [1, 2, 4, 8, 12]), (32, [1, 2, 4, 8, 16, 32])])
def test_pipeline_captures_one_graph_per_batch_bucket(max_batch, buckets):
    with open_pipeline(ModelSpec(("a", "b"), InputSpec.for_yolo(8)), max_batch=max_batch) as (pipeline, network):
        pipeline.warm_up(PredictOptions())
        assert network.captured_sizes == buckets == list_buckets(max_batch)
        for count in range(1, max_batch + 1):
            assert len(pipeline.run_batch([preprocess_pixels(pipeline, PIXELS)] * count, PredictOptions())) == count
        assert network.captured_sizes == buckets


def test_option_changes_reuse_graph_and_buffers():
    option_variants = [
        PredictOptions(),
        PredictOptions(max_detections=301),
        PredictOptions(0, multi_label=True, max_detections=2000),
    ]
    with open_pipeline(DETECTOR_SPEC) as (pipeline, _):
        batch, before = [preprocess_pixels(pipeline, PIXELS)] * 4, read_counters().graphs_instantiated
        expected = [pipeline.run_batch(batch, options)[0].to_dict() for options in option_variants]
        with pipeline._context:
            free_memory = pipeline._context.get_free_memory()
            for options, result in [*zip(option_variants, expected, strict=True)] * 2:
                assert pipeline.run_batch(batch, options)[0].to_dict() == result
                assert pipeline._context.get_free_memory() == free_memory
        assert read_counters().graphs_instantiated - before == 1


def test_jpegs_decode_into_pinned_memory_and_upload_in_one_copy():
    with open_pipeline(DETECTOR_SPEC) as (pipeline, _):
        pipeline.warm_up(PredictOptions())
        decoder = Decoder([], pipeline.allocate_pixels)
        decoded = [decoder.decode(lambda image: image, JPEG) for _ in range(4)]
        batch, before = list(map(pipeline.prepare_image, decoded)), read_counters()
        assert all(image.pixels is source.pixels for image, source in zip(batch, decoded, strict=True))
        pipeline.run_batch(batch[::-1], PredictOptions())
        assert read_counters().uploads - before.uploads == 1
        pipeline.run_batch(batch[::2], PredictOptions())
        assert read_counters().uploads - before.uploads == 3
        assert read_counters().uploaded_bytes - before.uploaded_bytes < 6 * (PIXELS.nbytes + 256)


def test_pinned_pool_reuses_blocks_and_close_frees_all_resources():
    gc.collect()
    before, images = read_counters(), [create_noise(0, 1000, 1000), JPEG[:-200], JPEG]
    model, _ = create_model(ModelSpec(("a", "b"), InputSpec.for_yolo(8)), slot_count=2)
    with model:
        model.warm_up()
        warm_allocations = read_counters().allocations
        kinds = [getattr(result, "kind", "ok") for result in model.stream(images * 100)]
        assert kinds == ["ok", "truncated", "ok"] * 100
        assert read_counters().allocations - warm_allocations <= 6  # 300 MB of pixels would fill 18 blocks
    after = read_counters()
    assert (after.allocations, after.streams, after.graphs) == (before.allocations, before.streams, before.graphs)


def test_pinned_buffer_stays_valid_after_pipeline_closes():
    with open_pipeline(DETECTOR_SPEC) as (pipeline, _):
        image = preprocess_pixels(pipeline, PIXELS)
    allocations = read_counters().allocations
    np.testing.assert_array_equal(image.pixels, PIXELS)
    del image
    assert read_counters().allocations == allocations - 1
