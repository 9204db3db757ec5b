"""Loading a bundle as a `Model`."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, Self, Unpack

from trtship.bundle import Bundle
from trtship.bundle.store import compute_sha256
from trtship.errors import OptionError
from trtship.runtime.backends.devices import Devices
from trtship.runtime.backends.selection import open_backend
from trtship.runtime.model import DEFAULT_MAX_WAIT, Model, OptionOverrides
from trtship.runtime.pipelines.cascade import Cascade, Screen, resolve_screen_classes
from trtship.runtime.results import PredictOptions
from trtship.types import StrPath

log = logging.getLogger(__name__)


def load(
    bundle: StrPath | Bundle,
    *,
    precision: str = "auto",
    backend: str = "auto",
    device: Devices = "auto",
    screen: Screen | None = None,
    exact: bool = False,
    max_wait: float = DEFAULT_MAX_WAIT,
    **options: Unpack[OptionOverrides],
) -> Model:
    """Load a bundle on the fastest available backend.

    An explicit `precision`, `backend` or `device` has no fallback: it is used, or loading fails.

    Args:
        bundle: The bundle's directory, or an open `Bundle`.
        precision: "fp32", "fp16", "int8" or "auto". "auto" skips a precision that missed its accuracy budget, and
            selects INT8 only where it was measured to be faster.
        backend: "tensorrt", "onnxruntime", "openvino" or "auto".
        device: "auto", "cpu", "cuda", "cuda:N" or N. For several GPUs, a list of those, or "cuda:all".
        screen: A classifier to run before this detector. Only images that pass it reach the detector.
        exact: Disable the two optimizations that change scores slightly: reduced-size JPEG decoding, and trimming
            the letterbox padding.
        max_wait: The maximum time, in seconds from 0 to 1, that an image waits for its batch to fill.
        **options: The defaults for every prediction. `confidence` (0.25) is the score that a detection must exceed.
            `iou` (0.45) is the NMS threshold. `max_detections` (300) limits the boxes per image. `multi_label` (False)
            allows several classes per box. `top_k` (5) is the number of classes that a classifier returns.

    Returns:
        The loaded model. Close it, or use it in a `with` block, to free its memory.

    Raises:
        OptionError: An argument is invalid.
        BundleError: The bundle is missing or corrupt.
        UnavailableError: No backend can run the bundle with these arguments on this machine.
    """
    opened_bundle, default_options, screen_input_spec = Bundle.open(bundle), PredictOptions(**options), None
    spec = opened_bundle.manifest.description
    if not 0 <= max_wait <= 1:
        raise OptionError(f"max_wait must be from 0 to 1 seconds, got {max_wait}.", remedy="The default is 0.002.")
    with ExitStack() as on_error:
        if screen:
            screen_bundle = Bundle.open(screen.bundle)
            screen_class_ids = resolve_screen_classes(screen, screen_bundle.manifest.description, spec)
            screen_input_spec = screen_bundle.manifest.description.preprocessing
            screen_pipeline, screen_config = open_backend(screen_bundle, precision, backend, device, exact=exact)
            on_error.callback(screen_pipeline.close)
        pipeline, config = open_backend(opened_bundle, precision, backend, device, exact=exact)
        on_error.pop_all()
    if screen:
        pipeline = Cascade(screen_pipeline, pipeline, screen_class_ids, screen.threshold, spec.labels)
        config = replace(config, screen=screen_config)
    log.info("Running %s", config)
    return Model(pipeline, spec, config, default_options, screen_input_spec=screen_input_spec, max_wait=max_wait)


@dataclass(frozen=True)
class LoadConfig:
    """The arguments of `load`, for a model that is loaded more than once, or on another machine."""

    bundle: StrPath | Bundle
    screen: Screen | None = None
    precision: str = "auto"
    backend: str = "auto"
    device: Devices = "auto"
    exact: bool = False
    options: PredictOptions = field(default_factory=PredictOptions)

    @property
    def bundles(self) -> list[StrPath | Bundle]:
        """The model's bundle, followed by the screen's if there is one."""
        return [self.bundle, self.screen.bundle] if self.screen else [self.bundle]

    @property
    def version(self) -> str:
        """A hash of the manifests of `bundles`, which changes when any of their files does."""
        manifests = "".join(Bundle.open(bundle).manifest.to_json() for bundle in self.bundles)
        return compute_sha256(manifests.encode())[:12]

    def resolve_bundles(self, open_bundle: Callable[[StrPath | Bundle], Bundle] = Bundle.open) -> Self:
        """A copy with each bundle replaced by `open_bundle(bundle)`, which fixes its manifest at the current state."""
        screen = self.screen and replace(self.screen, bundle=open_bundle(self.screen.bundle))
        return replace(self, bundle=open_bundle(self.bundle), screen=screen)

    def to_kwargs(self) -> dict[str, Any]:
        """The keyword arguments of `trtship.load`."""
        return {name: value for name, value in vars(self).items() if name != "options"} | vars(self.options)

    def load(self) -> Model:
        return load(**self.to_kwargs())


def open_model(
    bundle: Bundle, precision: str, backend: str = "auto", device: str | int = "auto", *, exact: bool = False
) -> Model:
    """`load` for accuracy checks and benchmarks: default options, no log message. `bundle` may be a BundleWriter."""
    pipeline, config = open_backend(bundle, precision, backend, device, exact=exact)
    return Model(pipeline, bundle.manifest.description, config, PredictOptions())
