"""`ColumnRequest`: how a job uses columns, for readers that choose types before it starts."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

from streamscale.fast_dataclasses import fast_dataclass
from streamscale.model.plan import Plan
from streamscale.model.schema import DatasetSchema
from streamscale.options.fit import FitOptions


@fast_dataclass
class ColumnRequest:
    is_unscaled: Callable[[str], bool]
    """Returns whether the job leaves the column of a given name unscaled. It must be picklable."""
    required_names: Collection[str] | None
    """The names or globs of the columns to read even if they are not numeric; None for all."""
    array_plans: Sequence[Plan] | None = None
    """The columns that an array must hold, in order; None to name its columns by index."""
    explicit_names: Collection[str] = ()
    """The columns selected by name, which are parsed as numbers even if they look like codes."""
    missing_texts: Collection[str] = ()
    """The texts that mean a missing value in a text file, in addition to those such as NA."""
    axis: int = -1
    """The feature axis of an array."""
    array_width: int = 0
    """The width of the training array. A .npy file of this width has its columns named by index."""
    indicator_count: int = 0
    """The number of missing-value indicators that follow the features of a scaled array."""
    schema: DatasetSchema | None = None
    """The schema of the scaler's training data, against which later data is read."""
    fit_options: FitOptions | None = None
    """The options of a fit or an update; None for a job that only applies a scaler."""
    is_inverse: bool = False
    """Whether the data holds scaled values, which lack the training data's number formats."""

    @classmethod
    def from_plans(
        cls,
        plans: Sequence[Plan],
        other_names: Collection[str],
        options: FitOptions,
        array_width: int,
    ) -> ColumnRequest:
        """Return the request of a job that applies `plans`, and also reads `other_names`.

        `options` and `array_width` are those of the fitted scaler.
        """
        scaled_names = frozenset(plan.name for plan in plans)
        feature_plans = [plan for plan in plans if plan.name not in options.label] or plans
        return cls(
            is_unscaled=partial(_is_not_in, scaled_names),
            required_names={*scaled_names, *other_names},
            # The request is pickled into every task, and steps may be large.
            array_plans=[replace(plan, steps=()) for plan in feature_plans],
            explicit_names=scaled_names,
            missing_texts=options.missing_texts,
            axis=options.axis,
            array_width=array_width,
        )


def _is_not_in(names: Collection[str], name: str) -> bool:
    return name not in names
