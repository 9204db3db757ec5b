"""The `map_batches` callable, and distribution of a bundle through Ray's object store."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray

from trtship.bundle import Bundle
from trtship.errors import OptionError, TrtshipError
from trtship.runtime.cpu import CORES_VARIABLE
from trtship.runtime.loading import load
from trtship.runtime.model import Model
from trtship.runtime.results import format_json_line
from trtship.types import StrPath

ColumnBatch = Mapping[str, Any]


@dataclass
class _ObjectStoreBundle(Bundle):
    object_refs: dict[str, Any]  # by file name: a reference to the file's bytes, or to the error from reading it

    def read(self, name: str) -> bytes:
        if name not in self.object_refs:
            return super().read(name)
        content: bytes | TrtshipError = ray.get(self.object_refs[name])
        if isinstance(content, TrtshipError):
            raise content
        return content


def share(bundle: StrPath | Bundle) -> Bundle:
    """Copy a bundle into Ray's object store, so that workers need no shared file system.

    Each worker fetches only the files that it loads. Later changes on disk do not affect the copy. As with a local
    bundle, a corrupt file raises an error only when a worker loads it.

    Args:
        bundle: The path of a bundle, or an open `Bundle`.

    Returns:
        A picklable `Bundle`, to pass as the `bundle` argument of `Predictor` or `trtship.Screen`.

    Raises:
        BundleError: `bundle` does not exist, or its manifest is invalid.
    """
    local_bundle, object_refs = Bundle.open(bundle), {}
    for name in local_bundle.manifest.files:
        try:
            object_refs[name] = ray.put(local_bundle.read(name))
        except TrtshipError as error:
            object_refs[name] = ray.put(error)
    return _ObjectStoreBundle(local_bundle.path, local_bundle.manifest, object_refs)


class Predictor:
    """A callable class for `ray.data.Dataset.map_batches` that runs a bundle on a column of images.

    The model uses as many CPU cores as Ray has reserved for its actor (`num_cpus`). An error from loading the bundle
    is raised by the first call, and not by the constructor.

    Args:
        bundle: The return value of `share`, or a path that exists on every node.
        column: The column of images, in any form that `Model.predict` accepts.
        **settings: Keyword arguments of `trtship.load`: `precision`, `backend`, `device`, `screen`, `exact`,
            `max_wait`, `confidence`, `iou`, `max_detections`, `multi_label` and `top_k`.
    """

    def __init__(self, bundle: StrPath | Bundle, *, column: str = "bytes", **settings: Any) -> None:
        self._column = column
        is_actor = ray.is_initialized() and ray.get_runtime_context().get_actor_id()
        if is_actor and (core_count := ray.get_runtime_context().get_assigned_resources().get("CPU")):
            os.environ[CORES_VARIABLE] = str(math.ceil(core_count))
        self._model: Model | TrtshipError
        try:
            self._model = load(bundle, **settings)
        except TrtshipError as error:  # Ray would treat an exception in a constructor as a crash, and restart the actor
            self._model = error

    def __call__(self, batch: ColumnBatch) -> ColumnBatch:
        """Run inference on one batch.

        Args:
            batch: A mapping from column name to values. A column `source`, or else `path`, sets each result's `source`.

        Returns:
            The columns of `batch`, with the image column replaced by `line`: the JSON that `trtship predict` prints.
            The line of an invalid image has the key `error`.

        Raises:
            OptionError: `batch` has no image column.
            TrtshipError: The bundle failed to load.
        """
        if isinstance(self._model, TrtshipError):
            raise self._model
        if self._column not in batch:
            raise OptionError(
                f"The batch has no column {self._column!r}.", remedy=f"Set column to one of: {', '.join(batch)}."
            )
        images = list(batch[self._column])
        lines = [
            json.dumps(row) if "error" in row else format_json_line(row["source"], result)
            for row, result in zip(_get_initial_rows(batch, len(images)), self._model.stream(images), strict=True)
        ]
        other_columns = {name: values for name, values in batch.items() if name != self._column}
        return {**other_columns, "line": np.array(lines, object)}


def _get_initial_rows(batch: ColumnBatch, row_count: int) -> list[dict[str, Any]]:
    """The fields of each row before inference: `source`, and `error` if `read_pictures` failed to read the file."""
    if "line" in batch and "identity" in batch:
        return [json.loads(line) for line in batch["line"]]
    sources = batch.get("source", batch.get("path", [None] * row_count))
    return [{"source": source if source is None else str(source)} for source in sources]
