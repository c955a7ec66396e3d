"""The steps that transform one column, and functions on the names of numeric dtypes."""

import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from functools import cache, cached_property
from itertools import takewhile

import numpy as np

from streamscale.fast_dataclasses import fast_dataclass
from streamscale.model.array_types import Floats
from streamscale.model.steps import Cast, Fill, Mask, Scope, Step, Steps

NULL_DTYPE = "null"
"""The dtype of a column that holds no value."""
BOOLEAN_DTYPE = "bool"
"""The dtype of a column whose values False and True are scaled as 0 and 1."""
NUMERIC_DTYPE_PATTERN = (
    r"bool|u?int(8|16|32|64)|float(16|32|64)|decimal(32|64|128|256)\(\d+, -?\d+\)"
)
_INTEGER_DTYPE_PATTERN = re.compile(r"bool|u?int(8|16|32|64)|decimal\d+\(\d+, 0\)")
_WIDEST_INTEGER_DTYPE = "decimal128(38, 0)"
_MAX_DECIMAL_DIGITS = 77  # of a 256-bit integer
_get_cast = cache(Cast)  # steps are immutable, so the columns of a model can share one

# The values of `Plan.shape`, as scaler files store them.
SCALAR = "scalar"
"""Each row holds one number."""
VECTOR = "vector"
"""Each row holds a list of the same length. Each position has its own statistics."""
RAGGED = "normed"
"""Each row holds a list of any length. The steps need no statistics."""


@fast_dataclass
class Plan:
    """The steps that transform one column, with the column's name, dtype and shape."""

    name: str
    dtype: str
    """The dtype of its numbers in the training data."""
    shape: str = SCALAR
    width: int = 1
    """The list length of a VECTOR column, and otherwise 1."""
    steps: Steps = ()
    """In order: a mask if it has sentinels, arithmetic, and a cast unless it keeps its dtype."""
    norm_group: str | None = None
    """Columns whose rows are normalized together all hold the name of one of them here."""
    accepts_lists: bool = False
    """Whether the values of a SCALAR column may come in lists, as forecasts under an alias do."""

    @cached_property
    def arithmetic_steps(self) -> Steps:
        """The steps between the mask and the cast."""
        return tuple([step for step in self.steps if not isinstance(step, (Mask, Cast))])

    @property
    def steps_before_sections(self) -> Steps:
        """The arithmetic steps up to the first that needs a cross-section."""
        return tuple(takewhile(lambda step: step.scope is not Scope.SECTION, self.arithmetic_steps))

    @property
    def sentinels(self) -> tuple[float, ...]:
        """The numbers that are treated as missing values."""
        first_step = self.steps[0] if self.steps else None
        return first_step.sentinels if isinstance(first_step, Mask) else ()

    @property
    def output_dtype(self) -> str:
        last_step = self.steps[-1] if self.steps else None
        return last_step.type if isinstance(last_step, Cast) else self.dtype

    @property
    def keeps_dtype(self) -> bool:
        """Whether the values are unchanged, except that sentinels become null."""
        return not (self.steps and isinstance(self.steps[-1], Cast))

    @cached_property
    def scope(self) -> Scope:
        """The widest scope of any step."""
        scope = Scope.VALUE
        for step in self.arithmetic_steps:
            if step.scope > scope:
                scope = step.scope
            elif step.stat_count > self.width:
                scope = max(scope, Scope.GROUP)
        return scope

    @property
    def fills_nulls(self) -> bool:
        """Whether a null becomes a number: the result of the steps for NaN."""
        return self.find_step(Fill) is not None

    @property
    def adds_nulls(self) -> bool:
        """Whether a number can become null, which it does if the steps turn it into NaN."""
        return bool(self.sentinels) and not self.fills_nulls

    def find_step[StepType: Step](self, step_type: type[StepType]) -> StepType | None:
        """Return the last step that is an instance of `step_type`, if any."""
        for step in reversed(self.steps):
            if isinstance(step, step_type):
                return step
        return None

    def with_arithmetic_steps(self, steps: Steps) -> Plan:
        """Return a copy that has `steps` between its mask and its cast."""
        mask = self.find_step(Mask)
        cast = self.find_step(Cast)
        return self.with_steps(filter(None, (mask, *steps, cast)))

    def with_cast(self, dtype: str | None) -> Plan:
        """Return a copy that casts its results to `dtype`, or has no cast if that is None."""
        steps = [step for step in self.steps if not isinstance(step, Cast)]
        if dtype:
            steps.append(_get_cast(dtype))
        return self.with_steps(steps)

    def with_steps(self, steps: Iterable[Step]) -> Plan:
        """Return a copy that has `steps`, which include any mask and cast."""
        # This runs for every column, and `dataclasses.replace` is slower.
        return Plan(
            self.name,
            self.dtype,
            self.shape,
            self.width,
            tuple(steps),
            self.norm_group,
            self.accepts_lists,
        )

    def list_stored_sentinels(self, dtype: str) -> list[float]:
        """Return the sentinels as they read back from a column of `dtype` or the training dtype."""
        if not self.sentinels:
            return []
        stored_values = set()
        for stored_dtype in {dtype, self.dtype}:
            stored_values.update(_round_to_float(self.sentinels, stored_dtype))
            if stored_dtype.startswith("decimal"):
                stored_values.update(_round_to_decimal(self.sentinels, stored_dtype))
        return sorted(stored_values)


def _round_to_float(values: Sequence[float], dtype: str) -> list[float]:
    """Round `values` to `dtype` if that is a narrow float, and drop those that overflow it."""
    float_dtype = dtype if dtype in ("float16", "float32") else "float64"
    with np.errstate(over="ignore"):
        rounded = np.array(values).astype(float_dtype).astype(np.float64)
    return list(rounded[np.isinf(rounded) == np.isinf(values)].tolist())


def _round_to_decimal(values: Sequence[float], dtype: str) -> list[float]:
    """Round `values` as reading a decimal does: first its unscaled integer, then the quotient."""
    scale = int(dtype.removesuffix(")").rpartition(" ")[2])
    integers = (Decimal(repr(value)).scaleb(scale) for value in values)
    return [
        float(integer) / float(10**scale)
        for integer in integers
        if integer.adjusted() < _MAX_DECIMAL_DIGITS
    ]


def build_sentinel_table(sentinels_by_column: Sequence[Sequence[float]]) -> Floats:
    """Return a matrix with a row for each column, padded with NaN, which equals no value."""
    max_sentinel_count = max(map(len, sentinels_by_column), default=0)
    table = np.full((len(sentinels_by_column), max_sentinel_count), np.nan)
    if max_sentinel_count:
        for row, sentinels in zip(table, sentinels_by_column, strict=True):
            row[: len(sentinels)] = sentinels
    return table


@cache
def is_integer_dtype(dtype: str) -> bool:
    """Return whether `dtype` is an integer or boolean type, or a decimal with a scale of 0."""
    return _INTEGER_DTYPE_PATTERN.fullmatch(dtype) is not None


def promote_dtypes(first: str, second: str) -> str:
    """Return the dtype of a column that has these two dtypes in different files."""
    if first == NULL_DTYPE:
        return second
    if second in (NULL_DTYPE, first):
        return first
    if first.startswith("float") and second.startswith("float"):
        return np.promote_types(first, second).name
    if not (is_integer_dtype(first) and is_integer_dtype(second)):
        return "float64"
    if first.startswith("decimal") or second.startswith("decimal"):
        return _WIDEST_INTEGER_DTYPE
    promoted = np.promote_types(first, second).name  # float64 for int64 with uint64
    return promoted if is_integer_dtype(promoted) else _WIDEST_INTEGER_DTYPE


def get_float_dtype(dtype: str) -> str:
    """Return the default dtype of the scaled values of a column of `dtype`."""
    return dtype if dtype == "float32" else "float64"
