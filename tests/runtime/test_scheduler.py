"""Batching, prefetching and their limits, on a fake pipeline."""

import itertools
import queue
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.runtime.fake_pipeline import (
    DEFAULT_OPTIONS,
    TIMEOUT_SECONDS,
    FakeImage,
    RecordingPipeline,
    create_scheduler,
    submit_images,
)
from trtship.errors import BackendError
from trtship.runtime.imaging.decoding import WeightedSemaphore
from trtship.runtime.results import PredictOptions
from trtship.runtime.scheduler import MAX_BATCH_BYTES, Request
from trtship.runtime.streaming import MAX_BYTES_IN_FLIGHT, OrderedPrefetcher

LONG_WAIT_SECONDS = 600  # a `max_wait` that never expires during a test


@pytest.fixture
def pipeline():
    return RecordingPipeline()


@pytest.fixture
def release_event():
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def slow_image(release_event):
    """An image whose preprocessing blocks until `release_event` is set."""
    return lambda: release_event.wait(TIMEOUT_SECONDS) and "slow"


def test_single_image_runs_before_deadline(pipeline):
    assert submit_images(create_scheduler(pipeline, 2, LONG_WAIT_SECONDS), "a")[0].result(TIMEOUT_SECONDS) == ("a", 5)


def test_full_batch_runs_and_partial_batch_waits_for_pending_decode(pipeline, slow_image, release_event):
    scheduler = create_scheduler(pipeline, 2, LONG_WAIT_SECONDS)
    futures = [scheduler.submit_image(slow_image, False, DEFAULT_OPTIONS), *submit_images(scheduler, "abcdef")]
    assert pipeline.batches.get(timeout=TIMEOUT_SECONDS) == list("abcd")
    release_event.set()
    assert sorted(pipeline.batches.get(timeout=TIMEOUT_SECONDS)) == ["e", "f", "slow"]
    assert [future.result(TIMEOUT_SECONDS)[0] for future in futures] == ["slow", *"abcdef"]


def test_partial_batch_runs_at_deadline(pipeline, slow_image):
    scheduler = create_scheduler(pipeline, 2, 0.01)
    slow_future, (fast_future,) = (
        scheduler.submit_image(slow_image, False, DEFAULT_OPTIONS),
        submit_images(scheduler, "a"),
    )
    assert fast_future.result(TIMEOUT_SECONDS)[0] == "a" and not slow_future.done()


def test_images_with_different_options_run_in_separate_batches(pipeline, slow_image):
    scheduler = create_scheduler(pipeline, 2, 0.05)
    scheduler.submit_image(slow_image, False, DEFAULT_OPTIONS)
    futures = [submit_images(scheduler, "a", PredictOptions(top_k=1 + index % 2))[0] for index in range(6)]
    assert [future.result(TIMEOUT_SECONDS)[1] for future in futures] == [1, 2] * 3


def test_decoding_is_bounded_while_all_slots_are_busy(pipeline):
    pipeline.unblocked.clear()
    scheduler, decode_counter = create_scheduler(pipeline, 2, LONG_WAIT_SECONDS), itertools.count(1)
    futures = [scheduler.submit_image(lambda: next(decode_counter), False, DEFAULT_OPTIONS) for _ in range(100)]
    for _ in range(2):
        pipeline.batches.get(timeout=TIMEOUT_SECONDS)
    with pytest.raises(queue.Empty):
        pipeline.batches.get(timeout=0.2)
    assert next(decode_counter) - 1 <= 2 * 4 + 4 + 2
    pipeline.unblocked.set()
    assert len({future.result(TIMEOUT_SECONDS) for future in futures}) == 100


def test_exception_propagates_to_future_and_worker_survives(pipeline):
    scheduler = create_scheduler(pipeline, 1, 0)
    for _ in range(5):
        assert isinstance(submit_images(scheduler, ["fault"])[0].exception(TIMEOUT_SECONDS), BackendError)
        assert isinstance(
            scheduler.submit_image(lambda: 1 / 0, False, DEFAULT_OPTIONS).exception(TIMEOUT_SECONDS), ZeroDivisionError
        )
    assert scheduler.run_image(lambda: "a", False, DEFAULT_OPTIONS) == ("a", 5)


def test_close_completes_enqueued_requests(pipeline):
    scheduler = create_scheduler(pipeline, 2, LONG_WAIT_SECONDS)
    futures = submit_images(scheduler, "abcdefghijklmnopq")
    scheduler.close()
    assert pipeline.closed and "".join(future.result(0)[0] for future in futures) == "abcdefghijklmnopq"
    with pytest.raises(BackendError, match="closed"):
        submit_images(scheduler, "a")


def test_close_during_run_image_does_not_deadlock(pipeline):
    scheduler = create_scheduler(pipeline, 2, LONG_WAIT_SECONDS)
    assert scheduler.run_image(lambda: scheduler.close() or "a", False, DEFAULT_OPTIONS) == ("a", 5)


def test_batch_size_is_limited_by_max_batch_bytes(pipeline, monkeypatch):
    monkeypatch.setattr(FakeImage, "nbytes", MAX_BATCH_BYTES // 2)
    futures = submit_images(create_scheduler(pipeline, 2, LONG_WAIT_SECONDS), "abcdefghij")
    assert [future.result(TIMEOUT_SECONDS)[0] for future in futures] == list("abcdefghij")
    assert max(len(pipeline.batches.get()) for _ in range(pipeline.batches.qsize())) == 2


@pytest.mark.parametrize("max_decoders", [1, 3, 16])
def test_concurrent_callers_lose_no_wakeup(pipeline, max_decoders):
    scheduler = create_scheduler(pipeline, max_decoders, 0.0005)

    def submit_random_requests(seed):
        rng = random.Random(seed)
        for _ in range(100):
            names = [f"{seed}.{index}" for index in range(rng.randint(1, 9))]
            futures = submit_images(scheduler, names, PredictOptions(top_k=rng.randint(1, 2)))
            cancelled = rng.random() < 0.2 and futures[-1].cancel()
            for future, name in zip(futures[: len(names) - cancelled], names, strict=False):
                assert future.result(TIMEOUT_SECONDS)[0] == name

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(submit_random_requests, range(6)))
    scheduler.close()
    assert pipeline.closed


@pytest.mark.parametrize(("nbytes", "limit"), [(1, 8), (MAX_BYTES_IN_FLIGHT // 2, 3), (2 * MAX_BYTES_IN_FLIGHT, 1)])
@pytest.mark.parametrize("iterate", [OrderedPrefetcher.iterate_inline, OrderedPrefetcher.iterate_threaded])
def test_prefetcher_limits_request_count_and_bytes(iterate, nbytes, limit):
    requests, started_counts = [], []

    def complete_first_request(request):
        started_counts.append(len(requests))
        request.outcome = 0
        request.listener.notify_completed(request)

    def start_request(index, listener):
        requests.append(request := Request(index, False, DEFAULT_OPTIONS, listener))
        if index:
            request.outcome = index
        else:
            threading.Timer(0.2, complete_first_request, [request]).start()
        return request, nbytes

    outcomes = iterate(OrderedPrefetcher(start_request, 8, 4), itertools.count())
    assert list(itertools.islice(outcomes, 21)) == list(range(21)) and started_counts == [limit]
    outcomes.close()


def test_weighted_semaphore_blocks_only_large_acquisitions():
    semaphore = WeightedSemaphore(1000)

    def acquire_and_release(amount):
        semaphore.acquire(amount, cleanups := [])
        for release in cleanups:
            release()
        return amount

    with ThreadPoolExecutor(2) as pool:
        semaphore.acquire(600, held_cleanups := [])
        assert pool.submit(acquire_and_release, 400).result(TIMEOUT_SECONDS) == 400
        blocked_future = pool.submit(acquire_and_release, 5000)
        assert pool.submit(acquire_and_release, 10).result(TIMEOUT_SECONDS) == 10
        with pytest.raises(TimeoutError):
            blocked_future.result(0.2)
        held_cleanups.pop()()
        assert blocked_future.result(TIMEOUT_SECONDS) == 5000
