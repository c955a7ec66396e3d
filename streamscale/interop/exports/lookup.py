"""The interface through which a formula reads the fitted parameters in each target."""

from collections.abc import Callable, Sequence

from streamscale.fast_dataclasses import fast_dataclass
from streamscale.interop.exports.expressions import Term, Value
from streamscale.interop.exports.knots import KnotTable
from streamscale.model.array_types import Floats


@fast_dataclass
class ParameterLookup:
    """How an export finds the parameters for a value's position and group."""

    column_description: str
    """The value's column, as an error message names it."""
    select_entry: Callable[[Floats], Value]
    """Takes a step's parameter, and returns its entry for the value's `stat_index`."""
    locate_among_knots: Callable[[Term, KnotTable], Term]
    """Returns a value's position in its row of the table, if it lies within those knots."""
    interpolate_knots: Callable[[Term, KnotTable], Term]
    """The inverse: returns the value at a position, which must lie within the row."""
    folds_constants: bool = True
    """Whether a parameter whose entries are all equal becomes a literal."""
    section_keys: Sequence[Term] = ()
    """The keys of `over=`, in a target whose window functions each name them."""

    def __call__(self, parameter: Floats) -> Value:
        """Return the value's entry of `parameter`."""
        if self.folds_constants and (parameter == parameter[0]).all():
            return float(parameter[0])
        return self.select_entry(parameter)
