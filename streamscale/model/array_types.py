"""Type aliases for the NumPy arrays that packages exchange."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Ints = NDArray[np.int64]
type Codes = NDArray[np.int32]
"""Indices into an array of values, such as a dictionary."""
type Bytes = NDArray[np.uint8]
type Records = NDArray[Any]
"""An array with a structured dtype."""
