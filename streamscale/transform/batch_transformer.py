"""Applies a `Transformer` to the Arrow record batches of one source."""

import threading
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from streamscale.columnar import numbers
from streamscale.columnar.columns import LeafBlocks, get_struct_field, replace_struct_field
from streamscale.columnar.compact import get_entries, is_compact, replace_entries
from streamscale.columnar.row_selection import RowPermutation
from streamscale.columnar.schema import Field, Schema, parse_arrow_type
from streamscale.columnar.stacking import is_stackable, iter_stacked_columns
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.kernels.blocks import Blocks
from streamscale.model.array_types import Floats, Ints
from streamscale.model.plan import NULL_DTYPE, SCALAR, Plan
from streamscale.model.steps import Scope
from streamscale.parquet.rewrite.changes import (
    ColumnChange,
    apply_change_to_field,
    apply_changes_to_schema,
)
from streamscale.sources.source import Source
from streamscale.transform.affine import is_affine_column, transform_affine_column
from streamscale.transform.indicators import INDICATOR_TYPE, build_indicator_array
from streamscale.transform.transformer import Transformer

type SectionTransform = Callable[[int, Floats], None]
"""Takes the index of a plan with `over`, and transforms the masked values of some rows."""


@fast_dataclass
class NormContext:
    """The context of a batch in which a norm spans several columns."""

    permutation: RowPermutation | None
    leaves: Mapping[int, LeafBlocks]
    """The norm groups' columns by plan index. A norm needs them all, so they are transformed."""


@fast_dataclass
class SectionContext:
    """The context of a column with `over`, whose cross-sections may extend beyond the batch."""

    sections: SectionTransform


class SectionBatch(NamedTuple):
    """A record batch, with the transform of its columns that have `over`, if there are any."""

    batch: pa.RecordBatch
    sections: SectionTransform | None = None


class BatchTransformer:
    """Transforms those columns of `source` that `transformer` changes.

    The methods take a column as an index into `changes`. Several threads may call them at once.
    """

    def __init__(self, transformer: Transformer, source: Source) -> None:
        fields = source.schema.fields
        self._transformer = transformer.with_field_dtypes(source.schema)
        self._source = source
        self._counts_by_thread: dict[int, Ints] = {}

        changed_fields = _find_changed_fields(transformer, source.schema)
        indicators = _find_indicators(transformer, source.schema)
        self._plan_indices = np.array([*changed_fields, *indicators.values()], np.int64)
        """For each of `changes`, its index in `transformer.plans`."""
        self.changes = _build_changes(transformer, source.schema, changed_fields)
        self.names = [transformer.names[index] for index in changed_fields]

        plans = transformer.plans
        self._norm_plan_indices = []
        if any(plans[index].norm_group for index in changed_fields):
            self._norm_plan_indices = [index for index, plan in enumerate(plans) if plan.norm_group]
        norm_names = [transformer.names[index] for index in self._norm_plan_indices]
        context_names = [*transformer.rules.by, *norm_names]
        self.context_columns = None
        """The paths of the columns that `build_context` reads, or None if it needs no batch."""
        if context_names:
            self.context_columns = [fields[name].path for name in context_names if name in fields]

    @property
    def transformer(self) -> Transformer:
        return self._transformer

    @property
    def source(self) -> Source:
        return self._source

    @property
    def accepts_compact_batches(self) -> bool:
        """Whether every result depends only on the value that it replaces."""
        return self.context_columns is None and not self._transformer.over

    @cached_property
    def plans(self) -> list[Plan]:
        """The plan of each of `changes`."""
        return [self._transformer.plans[index] for index in self._plan_indices.tolist()]

    @property
    def counts(self) -> Ints:
        """Each plan's counts of out-of-range and infinite values so far."""
        return sum(self._counts_by_thread.values(), self._transformer.allocate_counts())

    def build_context(self, batch: pa.RecordBatch) -> RowPermutation | NormContext | None:
        """Return what `transform_array` needs from the other columns of `batch`."""
        transformer = self._transformer
        permutation = self._source.build_permutation(
            batch, transformer.rules, transformer.group_id_resolver
        )
        if not self._norm_plan_indices:
            return permutation

        leaves = {}
        for index in self._norm_plan_indices:
            array = self._source.get_leaf_array(batch, transformer.names[index])
            leaves[index] = LeafBlocks(array, transformer.plans[index], index, permutation)
        column_blocks = [leaf.blocks for leaf in leaves.values()]
        all_blocks = Blocks.concatenate_blocks(column_blocks)
        self._transform_blocks(all_blocks)
        start = 0
        for blocks in column_blocks:
            stop = start + len(blocks.values)
            blocks.values[:] = all_blocks.values[start:stop]
            start = stop
        return NormContext(permutation, leaves)

    def transform_array(self, column: int, array: pa.Array, context: Any) -> pa.Array:
        """Apply `changes[column]` to its top-level `array`. `context` is from `build_context`."""
        change = self.changes[column]
        plan_index = int(self._plan_indices[column])
        output_type = apply_change_to_field(pa.field("", array.type), change).type
        if change.appended_name:
            leaf_array = get_struct_field(array, change.path[1:])
            return build_indicator_array(self._transformer, plan_index, leaf_array)

        def transform_leaf(leaf_array: pa.Array, leaf_type: pa.DataType) -> pa.Array:
            plan = self._transformer.plans[plan_index]
            if isinstance(context, SectionContext):
                leaf = LeafBlocks(leaf_array, plan, plan_index, None)
                self._transform_blocks(leaf.blocks, context.sections)
                return leaf.to_array(leaf_type)
            permutation = context
            if isinstance(context, NormContext):
                if plan_index in context.leaves:
                    return context.leaves[plan_index].to_array(leaf_type)
                permutation = context.permutation
            leaf = LeafBlocks(leaf_array, plan, plan_index, permutation)
            self._transform_blocks(leaf.blocks)
            return leaf.to_array(leaf_type)

        return replace_struct_field(array, change.path[1:], output_type, transform_leaf)

    def transform_batch(
        self,
        batch: pa.RecordBatch,
        schema: pa.Schema | None = None,
        sections: SectionTransform | None = None,
    ) -> pa.RecordBatch:
        """Return `batch` with all changes applied. Passing the result's `schema` saves time.

        Columns with `over` require `sections`, which `transform/sections.py` pairs with a batch.
        """
        if schema is None:
            schema = apply_changes_to_schema(batch.schema, self.changes)
        return pa.RecordBatch.from_arrays(self.transform_columns(batch, sections), schema=schema)

    def transform_columns(
        self, batch: pa.RecordBatch, sections: SectionTransform | None = None
    ) -> list[pa.Array]:
        """Return the arrays of `transform_batch`.

        If `accepts_compact_batches`, those of `batch` may be compact, and so may the results.
        """
        arrays: list[pa.Array] = batch.columns
        context = self.build_context(batch)
        stacked = self._transform_stacked(batch) if context is None else {}
        input_schema = batch.schema
        for column, change in enumerate(self.changes):
            index = input_schema.get_field_index(change.path[0])
            if column in stacked:
                arrays[index] = stacked[column]
            elif change.appended_name:
                array = self._expand_if_compact(batch.column(index), change)
                arrays.append(self.transform_array(column, array, context))
            elif sections and self.plans[column].scope is Scope.SECTION:
                arrays[index] = self.transform_array(
                    column, arrays[index], SectionContext(sections)
                )
            else:
                array = self._expand_if_compact(arrays[index], change)
                arrays[index] = self.transform_array(column, array, context)
        return arrays

    def _expand_if_compact(self, array: pa.Array, change: ColumnChange) -> pa.Array:
        """Return the top-level `array` that `change` reads, with a value for each row."""
        if not isinstance(array, pa.DictionaryArray):
            return array
        column_type = self._source.schema.arrow.field(change.path[0]).type
        return array.dictionary_decode() if is_compact(array.type, column_type) else array

    @cached_property
    def _stackable_columns(self) -> dict[int, int]:
        """The `changes` that turn top-level numbers into floats and add no nulls, by plan index."""
        schema = self._source.schema.arrow
        return {
            int(self._plan_indices[column]): column
            for column, (change, plan) in enumerate(zip(self.changes, self.plans, strict=True))
            if is_stackable(schema.field(change.path[0]).type)
            and change.value_type in (pa.float64(), pa.float32())
            and plan.shape == SCALAR
            and not (change.appended_name or plan.adds_nulls or plan.scope is Scope.SECTION)
        }

    def _transform_stacked(self, batch: pa.RecordBatch) -> dict[int, pa.Array]:
        """Return the results of those `_stackable_columns` that are short or compact in `batch`."""
        arrays = {
            plan_index: batch.column(self.changes[column].path[0])
            for plan_index, column in self._stackable_columns.items()
        }
        results = {}
        for blocks in iter_stacked_columns(arrays):
            self._transform_blocks(blocks)
            for plan_index, start, stop in blocks.runs[["column", "start", "stop"]].tolist():
                column = self._stackable_columns[plan_index]
                array = arrays[plan_index]
                is_valid = None
                if not self.plans[column].fills_nulls:
                    is_valid = numbers.get_validity_mask(get_entries(array))
                value_type = self.changes[column].value_type
                entries = numbers.from_floats(blocks.values[start:stop], is_valid, value_type)
                results[column] = replace_entries(array, entries)
        return results

    def _get_thread_counts(self) -> Ints:
        """Return the mutable counts of the calling thread."""
        thread_id = threading.get_ident()
        if thread_id not in self._counts_by_thread:
            self._counts_by_thread[thread_id] = self._transformer.allocate_counts()
        return self._counts_by_thread[thread_id]

    def _transform_blocks(self, blocks: Blocks, sections: SectionTransform | None = None) -> None:
        """Transform `blocks` in place, whose column numbers are plan indices.

        With `sections`, they are one run of a column with `over`.
        """
        counts = self._get_thread_counts()
        if sections is None:
            self._transformer.transform_blocks(blocks, counts)
        else:
            self._transformer.mask_and_count(blocks, counts)
            sections(int(blocks.runs["column"][0]), blocks.values)


class AffineBatchTransformer(BatchTransformer):
    """Transforms columns that have only an affine step in one pass, without adding to `counts`."""

    def __init__(self, transformer: Transformer, source: Source) -> None:
        super().__init__(transformer, source)
        self._affine_plans: dict[int, Plan] = {}
        if not transformer.is_inverse and not transformer.rules.by:
            for column, plan_index in enumerate(self._plan_indices[: len(self.names)].tolist()):
                plan = transformer.plans[plan_index]
                if is_affine_column(plan):
                    self._affine_plans[column] = plan

    def transform_array(self, column: int, array: pa.Array, context: Any) -> pa.Array:
        plan = self._affine_plans.get(column)
        if plan and (pa.types.is_floating(array.type) or pa.types.is_integer(array.type)):
            results = transform_affine_column(plan, numbers.view_as_numpy(array))
            if results is not None:
                return numbers.wrap_as_arrow(results, numbers.get_validity_mask(array))
        return super().transform_array(column, array, context)


def build_output_schema(transformer: Transformer, input_schema: pa.Schema) -> pa.Schema:
    """Return the schema that data with `input_schema` has after `transformer` is applied."""
    schema = Schema.from_arrow(input_schema)
    changes = _build_changes(transformer, schema, _find_changed_fields(transformer, schema))
    return apply_changes_to_schema(input_schema, changes)


def _find_indicators(transformer: Transformer, schema: Schema) -> dict[str, int]:
    """Return the `transformer.indicators` of the columns that `schema` has."""
    return {
        name: index
        for name, index in transformer.indicators.items()
        if transformer.names[index] in schema.fields
    }


def _find_plan_indices(transformer: Transformer, schema: Schema) -> list[int]:
    """Return the indices of the plans that `schema` has a field for, in time linear in `schema`."""
    index_by_name = transformer.index_by_name
    return sorted(index_by_name[name] for name in schema.fields if name in index_by_name)


def _find_changed_fields(transformer: Transformer, schema: Schema) -> dict[int, Field]:
    """Return the fields that `transformer` changes, by their index in `transformer.plans`."""
    changed_fields = {}
    for index in _find_plan_indices(transformer, schema):
        plan = transformer.plans[index]
        field = schema.fields[plan.name]
        is_counted = plan.name in transformer.count_only_names
        if _is_rewritten(plan, field, is_counted=is_counted):
            changed_fields[index] = field
    return changed_fields


def _is_rewritten(plan: Plan, field: Field, *, is_counted: bool) -> bool:
    """Return whether `field` is decoded and rewritten, as opposed to copied.

    `is_counted` is whether its out-of-range values are counted although it has no steps.
    """
    if plan.keeps_dtype and (field.type_name == NULL_DTYPE or not (plan.sentinels or is_counted)):
        return False
    return plan.accepts_lists or field.is_list == (plan.shape != SCALAR)


def _build_changes(
    transformer: Transformer, schema: Schema, changed_fields: Mapping[int, Field]
) -> tuple[ColumnChange, ...]:
    plans = transformer.plans
    changes = [_build_change(plans[index], field) for index, field in changed_fields.items()]
    for name, index in _find_indicators(transformer, schema).items():
        change = ColumnChange(
            schema.fields[plans[index].name].path,
            INDICATOR_TYPE,
            adds_nulls=False,
            values_per_null_row=plans[index].width,
            appended_name=name,
        )
        changes.append(change)
    return tuple(changes)


def _build_change(plan: Plan, field: Field) -> ColumnChange:
    dtype = str(field.type_name) if plan.keeps_dtype else plan.output_dtype
    values_per_null_row = plan.width if plan.fills_nulls or plan.norm_group else 1
    return ColumnChange(
        field.path, parse_arrow_type(dtype), plan.adds_nulls, plan.fills_nulls, values_per_null_row
    )
