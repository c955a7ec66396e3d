import pickle
from typing import NamedTuple

import numpy as np
import pytest

from streamscale.errors import FormatError
from streamscale.jit.compiler import allocate_on_stack, kernel


class Bounds(NamedTuple):
    low: int
    high: float


@kernel
def scale_by_two(values):
    for index in range(len(values)):
        values[index] *= 2


@kernel
def sum_clipped(values, bounds, start=0.5):
    total = allocate_on_stack(1, np.float64)
    total[0] = start
    for value in values:
        if value != value:
            raise FormatError("not a number")
        total[0] += min(max(value, bounds.low), bounds.high)
    return total[0]


def test_each_array_dtype_and_layout_is_compiled_separately():
    values = np.arange(6.0)
    bounds = Bounds(1, 4.0)
    assert sum_clipped(values, bounds) == 15.5
    assert sum_clipped(values[::2], bounds) == 7.5
    assert sum_clipped(values.astype(np.int16), start=0.0, bounds=bounds) == 15


def test_error_keeps_its_class_and_message():
    with pytest.raises(FormatError, match="not a number"):
        sum_clipped(np.array([np.nan]), Bounds(1, 4.0))


def test_readonly_array_is_never_written():
    values = np.ones(2)
    scale_by_two(values)
    values.flags.writeable = False
    with pytest.raises(Exception, match="readonly array"):
        scale_by_two(values)
    assert values.tolist() == [2, 2]


def test_kernel_is_pickled_by_name():
    assert pickle.loads(pickle.dumps(scale_by_two)) is scale_by_two
