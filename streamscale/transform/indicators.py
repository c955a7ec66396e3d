"""Missing-value indicators: 1 where the input of a column is null, NaN or a sentinel, and else 0.

No step creates or removes a missing value before the first `fill`. An indicator therefore depends
on the input alone, and on no statistic or group.
"""

import pyarrow as pa

from streamscale.columnar.columns import LeafBlocks
from streamscale.model.indicators import INDICATOR_DTYPE
from streamscale.parquet.rewrite.changes import ColumnChange, apply_change_to_field
from streamscale.transform.transformer import Transformer

INDICATOR_TYPE = pa.type_for_alias(INDICATOR_DTYPE)


def get_indicator_type(leaf_type: pa.DataType) -> pa.DataType:
    """Return the type of the indicator of a column or struct field of `leaf_type`."""
    change = ColumnChange(("",), INDICATOR_TYPE, adds_nulls=False)
    return apply_change_to_field(pa.field("", leaf_type), change).type


def build_indicator_array(transformer: Transformer, plan_index: int, leaf: pa.Array) -> pa.Array:
    """Return the indicator of `leaf`, the input of a plan, with the nesting of its filled form."""
    leaf_blocks = LeafBlocks(leaf, transformer.plans[plan_index], plan_index, None)
    leaf_blocks.blocks.values[:] = transformer.find_missing(leaf_blocks.blocks)
    return leaf_blocks.to_array(get_indicator_type(leaf.type))
