"""Type aliases that several packages share."""

import os

import numpy as np
from numpy.typing import NDArray

StrPath = str | os.PathLike[str]

BoolArray = NDArray[np.bool_]
Float32Array = NDArray[np.float32]
Float64Array = NDArray[np.float64]
IndexArray = NDArray[np.intp]
