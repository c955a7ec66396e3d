"""Lossless conversion between a model and the document of its scaler file."""

from collections.abc import Iterator
from typing import Any

from streamscale.model.groups import GroupKeys
from streamscale.model.model import Model, SkipCode
from streamscale.model.serialized_schema import SerializedSchema
from streamscale.options.quantiles import format_quantile_name
from streamscale.serialization.column_sets import encode_column_sets, insert_column_sets
from streamscale.serialization.columns import decode_column, encode_columns
from streamscale.serialization.document import (
    FORMAT_NAME,
    FORMAT_VERSION,
    Document,
    serialize_document,
)
from streamscale.serialization.group_tables import encode_group_table
from streamscale.serialization.options import decode_options, encode_options
from streamscale.serialization.sketches import decode_sketches, encode_sketches


def serialize_model(model: Model) -> bytes:
    """Return the contents of the scaler file of `model`."""
    return serialize_document(encode_model(model), iter_group_tables(model))


def iter_group_tables(model: Model) -> Iterator[bytes]:
    """Yield the tables for which the document of `model` has placeholders."""
    return map(encode_group_table, model.columns if model.groups else ())


def encode_model(model: Model, *, include_tables: bool = True) -> Document:
    """Return the document of `model`, with placeholders for its group tables.

    Without `include_tables` it has no sketches or column sets, so it can be shown but not saved.
    """
    ddof = model.options.ddof
    columns = model.columns
    column_sets: list[dict[str, Any]] = []
    if include_tables:
        column_sets, columns = encode_column_sets(columns, ddof)
    document = {
        "format": FORMAT_NAME,
        "version": FORMAT_VERSION,
        "id": model.identity,
        "rows": model.row_count,
        "options": encode_options(model.options),
        "columns": encode_columns(columns, ddof),
        "left": dict(model.skipped_columns),
        "skip_codes": {name: code.value for name, code in model.skip_codes.items()},
        "paths": [{"name": name, "path": list(path)} for name, path in model.paths.items()],
        "groups": model.groups.to_json(model.options.by) if model.groups else {},
        "schema": model.serialized_schema and model.serialized_schema.to_json(),
        "files": sorted(model.file_entries),
        "sketches": encode_sketches(model.columns if include_tables else ()),
    }
    if column_sets:
        document["column_sets"] = column_sets
    return document


def decode_model(document: Document) -> Model:
    """Return the model in `document`. Raise ValueError or TypeError if it is invalid."""
    from streamscale.serialization.structure import convert_document

    stored = convert_document(document)
    options = decode_options(stored.options)
    groups = GroupKeys.from_json(document["groups"], options.by)
    group_count = len(groups) if groups else 0

    quantile_names = list(map(format_quantile_name, options.quantiles))
    columns = [decode_column(column, group_count, quantile_names) for column in stored.columns]
    columns = insert_column_sets(stored.column_sets, columns, quantile_names)
    column_names = [column.name for column in columns]
    if not columns or len(set(column_names)) < len(columns):
        raise ValueError("'columns' is empty or has duplicate names")

    paths = {path.name: tuple(path.components) for path in stored.paths}
    for name in (*paths, *column_names, *options.by):
        if not paths.get(name):
            raise ValueError(f"'paths' has no path for column {name!r}")

    schema = None
    if stored.schema is not None:
        schema = SerializedSchema.from_json(stored.schema)
    return Model(
        options,
        decode_sketches(columns, document["sketches"]),
        skipped_columns=stored.skipped_columns,
        paths=paths,
        row_count=stored.row_count,
        groups=groups,
        file_entries=frozenset(stored.file_entries),
        saved_identity=stored.identity,
        serialized_schema=schema,
        skip_codes={name: SkipCode(code) for name, code in stored.skip_codes.items()},
    )
