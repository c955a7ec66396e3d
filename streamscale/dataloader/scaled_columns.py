"""The scaled columns of a batch, as one matrix with a row for each sample."""

import numpy as np
import pyarrow as pa

from streamscale.columnar.columns import LeafBlocks, read_blocks
from streamscale.columnar.matrices import transpose_into
from streamscale.columnar.numbers import allocate_array, view_as_numpy
from streamscale.columnar.row_selection import RowPermutation
from streamscale.dataloader.arrays import Array, gather_rows, get_row_bytes
from streamscale.dataloader.indicators import IndicatorColumns
from streamscale.dataloader.packing import PackedMatrix, as_bits
from streamscale.dataloader.raw_columns import flatten_to_matrix, get_row_width, reshape_to_matrix
from streamscale.dataloader.splits import PageSplit
from streamscale.errors import DataError, OptionError
from streamscale.kernels.batches import gather_matrix
from streamscale.kernels.blocks import NO_WEIGHTS, SINGLE, Blocks
from streamscale.model.array_types import Ints
from streamscale.model.plan import RAGGED, SCALAR
from streamscale.model.steps import Scope
from streamscale.parquet.column_reader import NumericColumns
from streamscale.parquet.rewrite.changes import ColumnChange, apply_change_to_field
from streamscale.sources.dataset import Dataset
from streamscale.sources.source import Source
from streamscale.transform.affine import is_affine_column, transform_affine_column
from streamscale.transform.provenance import is_scaled_by_transformer, validate_provenance
from streamscale.transform.transformer import Transformer

_MAX_CODEBOOK_ENTRIES = 1 << 16  # unpacking looks them up at random, so they must fit in the cache


class ScaledColumns:
    """Applies `transformer` to splits of `dataset`.

    With `rescale`, data that has already been scaled is scaled again. With `with_indicators`, the
    matrix ends with any missing-value indicators.

    Attributes:
        widths: The number of matrix columns for each of the transformer's plans.
        indicators: The `IndicatorColumns` that follow those, if any.
    """

    def __init__(
        self,
        transformer: Transformer,
        dataset: Dataset,
        *,
        rescale: bool,
        with_indicators: bool = False,
    ) -> None:
        transformer.validate_dataset(dataset)
        validate_provenance(transformer, dataset.sources, rescale=rescale, allow_scaled=True)
        _validate_sections_are_scaled(transformer, dataset)
        self.transformer = transformer
        plans = transformer.plans
        self._nested_names = {
            plan.name
            for plan in plans
            for source in dataset.schema_representatives
            if source.has_nested_values(plan)
        }
        self.widths = []
        for plan in plans:
            if plan.shape == RAGGED or plan.name in self._nested_names:
                self.widths.append(get_row_width(dataset, plan.name))
            else:
                self.widths.append(plan.width)
        self.indicators = None
        if with_indicators and transformer.indicators:
            self.indicators = IndicatorColumns(transformer, dataset, self.widths)
        self._is_elementwise = (
            not transformer.rules.by
            and not self._nested_names
            and all(plan.shape == SCALAR and plan.scope is Scope.VALUE for plan in plans)
        )
        self._is_affine = self._is_elementwise and all(
            is_affine_column(plan) and plan.output_dtype == transformer.matrix_dtype
            for plan in plans
        )

    def transform_pages(
        self, split: PageSplit, rows: Ints, allows_packing: bool
    ) -> Array | PackedMatrix | None:
        """Scale each dictionary entry of `split` once, and gather the matrix of its `rows`.

        With `allows_packing`, the result may stay dictionary-encoded. Return None if the caller
        must use `transform_batch` instead.
        """
        has_all_columns = self.transformer.index_by_name.keys() <= split.source.schema.fields.keys()
        if not self._is_elementwise or not has_all_columns:
            return None
        if self.indicators and split.source.footer_record.scalers:  # the file may store them
            return None
        with split.read_numeric_features() as features:
            entry_blocks = _build_entry_blocks(features)
            if self.indicators:
                is_missing = self.transformer.with_field_dtypes(split.source.schema).find_missing(
                    entry_blocks
                )
            try:
                self._transform_blocks(split.source, entry_blocks)
            except DataError:  # the invalid entry may be unused by `rows`
                return None
            table = features.values
            codes = features.codes
            dtype = self.transformer.matrix_dtype
            if self.indicators:  # their entries follow those of the features, in the same order
                indicator_codes = codes[self.transformer.indicator_indices] + np.uint32(len(table))
                codes = np.concatenate([codes, indicator_codes])
                table = np.concatenate([table, is_missing])
            elif allows_packing and len(table) <= min(_MAX_CODEBOOK_ENTRIES, len(rows)):
                packed = PackedMatrix.from_columns(features, dtype)
                if len(rows) < len(packed):
                    packed = PackedMatrix(packed.codebook, gather_rows(packed.words, rows))
                if get_row_bytes(packed.words) < get_row_bytes(packed):
                    return packed
            matrix = allocate_array(len(rows), len(codes), dtype=dtype)
            table_bits = as_bits(table.astype(dtype, copy=False))
            gather_matrix(table_bits, codes, rows, as_bits(matrix))
            return matrix

    def transform_batch(self, source: Source, batch: pa.RecordBatch) -> Array:
        """Return the scaled matrix of all rows of `batch`, which was read from `source`."""
        if (matrix := self._transform_affine(source, batch)) is not None:
            return matrix
        transformer = self.transformer
        permutation = source.build_permutation(
            batch, transformer.rules, transformer.group_id_resolver
        )
        column_major_blocks = []  # scalars and vectors, which are transposed together
        matrix_by_column = {}  # ragged and nested lists, whose items are already in row order
        for column, plan in enumerate(transformer.plans):
            leaf = source.get_leaf_array(batch, plan.name)
            if plan.name in self._nested_names:
                matrix_by_column[column] = self._transform_nested(source, leaf, column, permutation)
            elif plan.shape == RAGGED:
                matrix_by_column[column] = self._transform_ragged(source, leaf, column)
            else:
                blocks = read_blocks(leaf, plan, column, permutation, allow_view=True)
                column_major_blocks.append(blocks)
        matrix = self._transform_column_major(source, column_major_blocks, len(batch), permutation)
        if matrix_by_column:
            matrix = self._insert_list_columns(matrix, matrix_by_column)
        if self.indicators:
            indicators = self.indicators.read_matrices(source, batch)
            matrix = np.concatenate([matrix, *indicators], axis=1, dtype=matrix.dtype)
        return matrix

    def _transform_affine(self, source: Source, batch: pa.RecordBatch) -> Array | None:
        """Scale each column of `batch` in one pass, or return None if it needs the general path."""
        if not self._is_affine or self.indicators or source.footer_record.scalers:
            return None
        plans = self.transformer.plans
        leaves = [source.get_leaf_array(batch, plan.name) for plan in plans]
        for leaf in leaves:
            is_number = pa.types.is_floating(leaf.type) or pa.types.is_integer(leaf.type)
            if not is_number or leaf.null_count:
                return None
        columns = allocate_array(len(plans), len(batch), dtype=self.transformer.matrix_dtype)
        for plan, leaf, out in zip(plans, leaves, columns, strict=True):
            if transform_affine_column(plan, view_as_numpy(leaf), out) is None:
                return None
        matrix = allocate_array(len(batch), len(plans), dtype=columns.dtype)
        transpose_into(columns, matrix)
        return matrix

    def _transform_column_major(
        self,
        source: Source,
        column_blocks: list[Blocks],
        row_count: int,
        permutation: RowPermutation | None,
    ) -> Array:
        """Scale `column_blocks`, whose rows are in `permutation` order, into a row-major matrix."""
        dtype = self.transformer.matrix_dtype
        if not column_blocks:
            return allocate_array(row_count, 0, dtype=dtype)
        blocks = column_blocks[0]
        if len(column_blocks) > 1 or not blocks.values.flags.writeable:
            blocks = Blocks.concatenate_blocks(column_blocks)
        self._transform_blocks(source, blocks)
        matrix = allocate_array(row_count, len(blocks.values) // row_count, dtype=dtype)
        transpose_into(blocks.values.reshape(-1, row_count), matrix)
        if permutation is None:
            return matrix
        return gather_rows(matrix, permutation.destinations)

    def _transform_ragged(self, source: Source, leaf: pa.Array, column: int) -> Array:
        """Scale `leaf`, which holds the lists of plan number `column`, into a matrix."""
        plan = self.transformer.plans[column]
        blocks = read_blocks(leaf, plan, column, None)
        self._transform_blocks(source, blocks)
        return reshape_to_matrix(blocks.values, leaf, plan.name, self.widths[column])

    def _transform_nested(
        self, source: Source, leaf: pa.Array, column: int, permutation: RowPermutation | None
    ) -> Array:
        """Scale `leaf`, which holds the nested lists of plan number `column`, into a matrix."""
        plan = self.transformer.plans[column]
        leaf_blocks = LeafBlocks(leaf, plan, column, permutation)
        self._transform_blocks(source, leaf_blocks.blocks)
        to_float64 = ColumnChange(("",), pa.float64(), True)
        output_type = apply_change_to_field(pa.field("", leaf.type), to_float64).type
        return flatten_to_matrix(leaf_blocks.to_array(output_type), plan.name, self.widths[column])

    def _insert_list_columns(self, matrix: Array, matrix_by_column: dict[int, Array]) -> Array:
        """Merge `matrix_by_column` with `matrix`, which has all other plans, in plan order."""
        merged = allocate_array(len(matrix), sum(self.widths), dtype=matrix.dtype)
        output_start = 0
        input_start = 0
        for column, width in enumerate(self.widths):
            if column in matrix_by_column:
                values = matrix_by_column[column]
            else:
                values = matrix[:, input_start : input_start + width]
                input_start += width
            merged[:, output_start : output_start + width] = values
            output_start += width
        return merged

    def _transform_blocks(self, source: Source, blocks: Blocks) -> None:
        """Scale `blocks` in place, except for columns that this scaler has scaled in `source`."""
        names = self.transformer.names
        transformer = self.transformer.with_field_dtypes(source.schema)
        if source.footer_record.scalers:
            is_scaled = [is_scaled_by_transformer(transformer, source, name) for name in names]
            unscaled_runs = blocks.runs[~np.array(is_scaled, bool)[blocks.runs["column"]]]
            blocks = Blocks(blocks.values, unscaled_runs, NO_WEIGHTS)
        transformer.transform_blocks(blocks, transformer.allocate_counts())


def _validate_sections_are_scaled(transformer: Transformer, dataset: Dataset) -> None:
    """Raise OptionError if a split would have to be scaled with `over`."""
    for index in transformer.section_indices:
        name = transformer.names[index]
        for source in dataset.sources:
            if not is_scaled_by_transformer(transformer, source, name):
                raise OptionError(
                    f"batches cannot apply the over= of column {name!r}, since a shard or a batch "
                    "holds only part of a group; write the data with transform_files, and pass "
                    "that output to batches"
                )


def _build_entry_blocks(features: NumericColumns) -> Blocks:
    """Return unweighted blocks over all of `features.values`, including each column's null."""
    column_count = len(features.codes)
    first_null = len(features.values) - column_count
    null_runs = Blocks.from_matrix(features.values[first_null:, None], np.arange(column_count)).runs
    null_runs["start"] += first_null
    null_runs["stop"] += first_null
    runs = np.concatenate([features.blocks.runs, null_runs])
    runs["kind"] = SINGLE
    return Blocks(features.values, runs, NO_WEIGHTS)
