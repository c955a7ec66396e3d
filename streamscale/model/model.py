"""The result of a fit, from which everything that a scaler does is derived."""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import field, fields, replace
from enum import StrEnum
from functools import cached_property
from itertools import repeat
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from streamscale.errors import OptionError
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.messages import format_option
from streamscale.model.array_schema import ArrayPaths, ArraySchema
from streamscale.model.array_types import Floats, Records
from streamscale.model.groups import GroupKeys
from streamscale.model.indicators import INDICATOR_SUFFIX
from streamscale.model.plan import SCALAR, VECTOR, Plan
from streamscale.model.serialized_schema import SerializedSchema
from streamscale.model.steps import Scope, Step, Steps
from streamscale.options.fields import ALL_COLUMNS
from streamscale.options.fit import FitOptions
from streamscale.options.patterns import build_column_error, expand_pattern, expand_patterns
from streamscale.options.pipeline import has_indicator
from streamscale.options.transform import ColumnAlias

if TYPE_CHECKING:
    from streamscale.model.schema import DatasetSchema

STACKED_NAME = ALL_COLUMNS
"""The name of the vector column that holds the arrays of a `ColumnSet`."""
_IDENTITY_HEX_DIGITS = 16


class SkipCode(StrEnum):
    """What `update` and `merge` must know of a skipped column. Scaler files store the values."""

    NO_VALUES = "no_values"
    """The column had no values, so more data can make it a feature."""
    INTEGER_PRECISION = "integer_precision"
    """float64 cannot represent its integers, so it is skipped in the merged scaler as well."""


@fast_dataclass(eq=False)
class Column:
    """One fitted column: its plan, and its training statistics."""

    plan: Plan
    method: str
    moments: Records
    """Of the training values, with shape (1 + group count, `plan.width`). Row 0 is for all groups
    together. Flattened, the entries are in the order of a step's parameters."""
    prepared_moments: Records | None = None
    """The moments after the method's leading stateless operations, if a later one needs them."""
    zero_spread_count: int = 0
    """The number of entries whose divisor was 0, and was replaced by 1."""
    may_be_binary: bool = False
    """Whether the column is not scaled as long as all of its training values are 0 or 1."""
    sketch: Records | None = None
    """A histogram sketch for each position. All columns of a model have one, or none has."""
    has_zero_spread: NDArray[np.bool_] | bool = False
    """Which entries `zero_spread_count` counts. A scaler file does not store this."""
    quantiles: Mapping[str, Floats] = field(default_factory=dict)
    """Those of the option `quantiles`, by a name such as q01. Each is a flat array with an entry
    for each of `moments`, which is NaN if the count is 0."""

    def __post_init__(self) -> None:
        self.moments.setflags(write=False)

    def with_fitted_steps(self, steps: Steps, zero_spread_count: int) -> Column:
        """Return a copy whose plan has `steps`."""
        # This runs for every column, and `dataclasses.replace` is slower.
        return Column(
            self.plan.with_steps(steps),
            self.method,
            self.moments,
            self.prepared_moments,
            zero_spread_count,
            self.may_be_binary,
            self.sketch,
            quantiles=self.quantiles,
        )

    @property
    def name(self) -> str:
        return self.plan.name

    @property
    def indicator_name(self) -> str | None:
        """The name of the added column that marks its missing values, if its method has one."""
        return self.name + INDICATOR_SUFFIX if has_indicator(self.method) else None


@fast_dataclass(eq=False)
class ColumnSet(Sequence[Column]):
    """Scalar columns without groups that share a method and a dtype, stored as arrays.

    One NumPy or kernel call on `stacked` serves all of the columns. The items of the sequence are
    views of its arrays. They are created on first access, since 100,000 of them take seconds.
    """

    names: Collection[str]
    stacked: Column
    """A vector column whose position `i` holds the statistics and parameters of column `i`."""

    @classmethod
    def from_columns(cls, columns: Sequence[Column]) -> ColumnSet:
        """Stack `columns`, which must differ only in their names, statistics and parameters.

        The result has no sketches, which are large, and which no step depends on.
        """
        first = columns[0]
        steps_by_column = [column.plan.steps for column in columns]
        steps = tuple(map(_stack_steps, zip(*steps_by_column, strict=True)))
        stacked = Column(
            Plan(STACKED_NAME, first.plan.dtype, VECTOR, len(columns), steps),
            first.method,
            _concatenate_records([column.moments for column in columns])[None],
            may_be_binary=first.may_be_binary,
            quantiles={
                name: np.concatenate([column.quantiles[name] for column in columns])
                for name in first.quantiles
            },
        )
        if first.prepared_moments is not None:
            prepared_moments = _concatenate_records([column.prepared_moments for column in columns])
            stacked = replace(stacked, prepared_moments=prepared_moments[None])
        return cls([column.plan.name for column in columns], stacked)

    def iter_column_steps(self) -> Iterator[Steps]:
        """Yield the steps of each column, with views of the stacked parameters."""
        step_views = [_split_step(step, len(self)) for step in self.stacked.plan.steps]
        return zip(*step_views, strict=True) if step_views else repeat((), len(self))

    def list_zero_spread_counts(self) -> list[int]:
        """Return the `zero_spread_count` of each column."""
        has_zero_spread = np.broadcast_to(self.stacked.has_zero_spread, len(self))
        return list(has_zero_spread.astype(int).tolist())

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[Column]:
        return iter(self._views)

    def __getitem__(self, index: Any) -> Any:
        return self._views[index]

    @cached_property
    def _views(self) -> tuple[Column, ...]:
        stacked = self.stacked
        prepared_moments = stacked.prepared_moments
        sketch = stacked.sketch
        norm_group = min(self.names) if stacked.plan.norm_group else None
        zero_spread_counts = self.list_zero_spread_counts()

        views = []
        names_and_steps = zip(self.names, self.iter_column_steps(), strict=True)
        for index, (name, steps) in enumerate(names_and_steps):
            position = slice(index, index + 1)
            view = Column(
                Plan(name, stacked.plan.dtype, SCALAR, 1, steps, norm_group),
                stacked.method,
                stacked.moments[:, position],
                prepared_moments=None
                if prepared_moments is None
                else prepared_moments[:, position],
                zero_spread_count=zero_spread_counts[index],
                may_be_binary=stacked.may_be_binary,
                sketch=None if sketch is None else sketch[position],
                quantiles={key: values[position] for key, values in stacked.quantiles.items()},
            )
            views.append(view)
        return tuple(views)


@fast_dataclass(eq=False)
class Model:
    """The fitted columns, with the options of the fit and a description of its data."""

    options: FitOptions
    columns: Sequence[Column]
    """A tuple, or a `ColumnSet` if the training data was a wide array."""
    skipped_columns: Mapping[str, str]
    """The other columns of the training data, each with the reason why it is not scaled."""
    paths: Mapping[str, tuple[str, ...]]
    """The path of each training column, in order; then those of the partition keys, and of the
    struct fields in use."""
    row_count: int
    groups: GroupKeys | None = None
    file_entries: frozenset[str] = frozenset()
    """An encoded `CountedFile` for each training file."""
    saved_identity: str | None = None
    """The identity in the scaler file that the model was loaded from. Its outputs record that."""
    serialized_schema: SerializedSchema | None = None
    """None if the statistics were given, or come from a scaler file before version 3."""
    skip_codes: Mapping[str, SkipCode] = field(default_factory=dict)
    """A code for each of `skipped_columns` whose reason affects `update` and `merge`."""

    @cached_property
    def schema(self) -> DatasetSchema | None:
        """The schema of the training data."""
        if self.serialized_schema is None:
            return None
        from streamscale.model.schema import DatasetSchema  # imports pyarrow

        return DatasetSchema.deserialize(self.serialized_schema)

    @cached_property
    def features(self) -> Sequence[Column]:
        """All columns except the labels."""
        labels = set(self.options.label)
        if not labels:
            return self.columns
        return tuple(column for column in self.columns if column.name not in labels)

    @property
    def feature_names(self) -> list[str]:
        if isinstance(self.features, ColumnSet):
            return list(self.features.names)
        return [column.name for column in self.features]

    @property
    def output_names(self) -> list[str]:
        """The names of the features, followed by those of their indicators."""
        names = self.feature_names
        return names + [name + INDICATOR_SUFFIX for name in names if name in self.indicated_names]

    @cached_property
    def indicated_names(self) -> frozenset[str]:
        """The names of the columns that have a missing-value indicator."""
        if self.column_set is not None:  # creating a view of each column is slow
            return frozenset(
                self.column_set.names if self.column_set.stacked.indicator_name else ()
            )
        return frozenset(column.name for column in self.columns if column.indicator_name)

    @cached_property
    def array_width(self) -> int:
        """The column count of the training array, or 0 if the training data was a table."""
        return len(self.paths) if all(map(str.isdecimal, self.paths)) else 0

    @cached_property
    def column_set(self) -> ColumnSet | None:
        """`columns`, if they are stored as one `ColumnSet`."""
        return self.columns if isinstance(self.columns, ColumnSet) else None

    def stack_columns(self) -> Model:
        """Return the model with its `column_set`, if any, as one vector column.

        The result treats arrays as this model does, but its errors cannot name a column.
        """
        if self.column_set is None:
            return self
        return replace(
            self,
            columns=(self.column_set.stacked,),
            paths={STACKED_NAME: (STACKED_NAME,)},
            serialized_schema=None,
        )

    def unstack_columns(self) -> Model:
        """Undo `stack_columns`: make each position of the only column a column of an array."""
        (stacked,) = self.columns
        paths = ArrayPaths(stacked.plan.width)
        return replace(
            self,
            columns=ColumnSet(paths, stacked),
            paths=paths,
            serialized_schema=ArraySchema(stacked.plan.width, stacked.plan.dtype),
        )

    def select_columns(
        self, patterns: Sequence[str | ColumnAlias] | None, exclude: Sequence[str] = ()
    ) -> Sequence[Column]:
        """Return the columns that match `patterns`, in that order, and do not match `exclude`.

        `patterns` holds names, globs and aliases. None selects all columns.
        """
        if patterns is None and not exclude:
            return self.columns
        column_by_name = {column.name: column for column in self.columns}
        selected = dict(column_by_name) if patterns is None else {}
        for pattern in patterns or ():
            if isinstance(pattern, ColumnAlias):
                selected[pattern.name] = _resolve_alias(pattern, column_by_name)
            else:
                for name in expand_pattern("columns", pattern, column_by_name):
                    selected[name] = column_by_name[name]

        matchable_names = {**self.skipped_columns, **column_by_name, **selected}
        for name in expand_patterns("exclude", exclude, matchable_names):
            selected.pop(name, None)
        if selected:
            return list(selected.values())
        if exclude:
            raise OptionError(f"{format_option('exclude')} leaves no column; select at least one")
        raise OptionError(f"{format_option('columns')} is empty; select at least one column")

    @cached_property
    def identity(self) -> str:
        """A digest that is equal for models that transform every value identically.

        The footers of outputs store it, so its formula cannot change.
        """
        if self.saved_identity:
            return self.saved_identity
        digest = hashlib.sha256()
        for column in self.columns:
            digest.update(_encode_plan_structure(column.plan))
            if has_indicator(column.method):
                digest.update(b"indicator")
            for step in column.plan.arithmetic_steps:
                for parameter in step.parameters:
                    digest.update(np.ascontiguousarray(parameter, "<f8").data)
        if self.groups:
            for keys in self.groups.columns:
                digest.update(ascii(keys).encode())
        if self.options.over:
            digest.update(ascii(self.options.over).encode())
        return digest.hexdigest()[:_IDENTITY_HEX_DIGITS]


def _encode_plan_structure(plan: Plan) -> bytes:
    """Encode what identifies `plan` besides its parameters.

    Each string is one that the scaler file stores, so renaming a class or a field has no effect.
    """
    stored_names = [step.name for step in plan.arithmetic_steps]
    if plan.norm_group:
        stored_names.append(plan.norm_group)
    return f"({plan.name!r}, {plan.output_dtype!r}, {stored_names!r})".encode()


def _resolve_alias(alias: ColumnAlias, column_by_name: Mapping[str, Column]) -> Column:
    """Return the column that `alias` refers to, under the alias's name."""
    column = column_by_name.get(alias.scaler_column)
    if column is None:
        raise build_column_error("columns", alias.scaler_column, column_by_name)
    accepts_lists = column.plan.shape == SCALAR and column.plan.scope is not Scope.SECTION
    plan = replace(column.plan, name=alias.name, accepts_lists=accepts_lists)
    return replace(column, plan=plan)


def _stack_steps(steps: Sequence[Step]) -> Step:
    """Return one step with the concatenated parameters of `steps`, which have one type."""
    first = steps[0]
    if not first.parameters:
        return first
    arrays_by_field = (list(map(attrgetter(item.name), steps)) for item in fields(first))
    return type(first)(*map(np.concatenate, arrays_by_field))


def _split_step(step: Step, width: int) -> Iterator[Step]:
    """Return a step for each of the `width` positions of `step`, with views of its parameters."""
    if not step.parameters:
        return repeat(step, width)
    return map(type(step), *(parameter[:, None] for parameter in step.parameters))


def _concatenate_records(tables: Iterable[Records | None]) -> Records:
    """Join `tables` as bytes, since `np.concatenate` takes microseconds over each record dtype."""
    arrays = [table for table in tables if table is not None]
    return np.frombuffer(bytearray().join(map(np.ndarray.tobytes, arrays)), arrays[0].dtype)
