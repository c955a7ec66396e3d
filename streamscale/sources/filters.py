"""Binding `where` to the schema of a dataset, before any of its rows is read."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from streamscale.errors import DataError
from streamscale.model.model import Model
from streamscale.options.patterns import build_column_error
from streamscale.sources.dataset import Dataset

if TYPE_CHECKING:
    from streamscale.columnar.predicate import Predicate


def bind_where(
    where: Any, dataset: Dataset, exempt_columns: Collection[str] = ()
) -> Predicate | None:
    """Return `where` as a predicate that is type-checked against the schema of `dataset`.

    Raise DataError if it tests a column that is scaled, other than `exempt_columns`.
    """
    if where is None:
        return None
    from streamscale.columnar.predicate import Predicate

    predicate = Predicate(where)
    names = predicate.column_names
    column_types = {name: get_column_type(dataset, name, "where") for name in names}
    for name in names:
        if name not in exempt_columns and (label := find_scaled_source(dataset, name)):
            raise DataError(
                f"where tests column {name!r}, which is scaled in {label}, so it would compare "
                "scaled values; use the original data, or test a column that is not scaled"
            )
    return predicate.bind_types(column_types)


def get_column_type(dataset: Dataset, name: str, option_name: str) -> pa.DataType:
    """Return the dataset's type of the column, struct field or partition key `name`.

    If there is none, the error says that the option `option_name` refers to it.
    """
    schema = dataset.schema.to_arrow()
    field_maps = [source.schema.fields for source in dataset.schema_representatives]
    field = next((fields[name] for fields in field_maps if name in fields), None)
    path = field.path if field else (name,)
    indices = schema.get_all_field_indices(path[0])
    if field and not indices:
        raise DataError(f"{option_name} names {name!r}, which is {field.skip_reason}; cast it")
    if not indices:
        available_names = [other_name for fields in field_maps for other_name in fields]
        available_names += dataset.partition_keys
        raise build_column_error(option_name, name, dict.fromkeys(available_names))
    dtype = schema.field(indices[0]).type
    for field_name in path[1:]:
        dtype = dtype.field(field_name).type
    return dtype


def find_scaled_source(dataset: Dataset, name: str) -> str | None:
    """Return the label of a source whose provenance shows that column `name` is scaled."""
    for source in dataset.sources:
        if name in source.footer_record.scalers:
            return source.label
    return None


def list_exempt_columns(dataset: Dataset, model: Model, *, rescale: bool = False) -> set[str]:
    """Return the columns that count as original data, whatever their provenance shows.

    `rescale` exempts all. Otherwise they are those in which `model` only masked sentinels.
    """
    if rescale:
        return {name for source in dataset.sources for name in source.footer_record.scalers}
    masked_names = {column.name for column in model.columns if column.plan.keeps_dtype}
    for source in dataset.sources:
        scalers = source.footer_record.scalers
        recorded_names = masked_names & scalers.keys()
        masked_names -= {name for name in recorded_names if scalers[name] != [model.identity]}
    return masked_names
