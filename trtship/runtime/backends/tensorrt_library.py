"""The two TensorRT libraries, which share a Python API but have incompatible plans."""

import logging
from collections import deque
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

from trtship.errors import UnavailableError
from trtship.extras import import_optional
from trtship.runtime.cuda.driver import DOCTOR_REMEDY

log = logging.getLogger(__name__)

TENSORRT, RTX = "tensorrt", "tensorrt_rtx"
VERBOSE = logging.DEBUG - 5  # the logging level for TensorRT's VERBOSE severity
TURING = 75  # the compute capability of the RTX 2080 Ti


def list_installed_libraries() -> list[str]:
    """In order of preference: `tensorrt` autotunes on the GPU, and has INT8 kernels for Turing."""
    return [name for name in (TENSORRT, RTX) if find_spec(name)]


class TensorRtLibrary:
    """The imported module `name` as `api`, with a logger that collects its errors."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.api: Any = import_optional(name)
        self.version: str = self.api.__version__
        api = self.api
        errors = self._errors = deque[str](maxlen=4)

        class ErrorCollectingLogger(api.ILogger):  # type: ignore[misc, name-defined]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(api.ILogger.Severity.ERROR):
                    errors.append(message.strip())
                if "across different models of devices" in message:
                    log.warning("%s Run `trtship build BUNDLE --force` on this GPU.", message.strip())
                else:
                    verbose = int(severity) > int(api.ILogger.Severity.INFO)
                    log.log(VERBOSE if verbose else logging.DEBUG, "%s: %s", name, message)

        self.logger = ErrorCollectingLogger()

    def create_builder(self) -> Any:
        return self._create_object(self.api.Builder)

    def create_runtime(self) -> Any:
        return self._create_object(self.api.Runtime)

    def pop_errors(self) -> str:
        """Return and clear the logged errors. TensorRT's functions report a failure only as None or False."""
        text = " ".join(self._errors) or "no error was logged"
        self._errors.clear()
        return text.rstrip(".")

    def _create_object(self, constructor: Callable[[Any], Any]) -> Any:
        try:
            return constructor(self.logger)
        except TypeError:  # pybind11 raises this when a factory function returns a null pointer
            raise UnavailableError(
                f"{self.name} failed to initialize: {self.pop_errors()}.", remedy=DOCTOR_REMEDY
            ) from None


@cache
def load_library(name: str) -> TensorRtLibrary:
    """The one instance for `name`. TensorRT uses the first logger that it receives for the process's lifetime."""
    return TensorRtLibrary(name)
