"""What the options and the scaler's stored schema say about text columns before any is read."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import pyarrow as pa
from pyarrow import types

from streamscale.fast_dataclasses import fast_dataclass
from streamscale.model.text_schema import TextColumn, TextSchema
from streamscale.options.column_types import split_column_type
from streamscale.options.fields import ALL_COLUMNS
from streamscale.options.patterns import is_match
from streamscale.options.read import ReadOptions
from streamscale.sources.column_request import ColumnRequest

_TEMPORAL_TYPES = {"date": pa.date32(), "timestamp": pa.timestamp("us")}
_UNKNOWN_COLUMN = TextColumn()


@fast_dataclass
class TextContext:
    """The options, the column request and the stored schema, with queries for each column."""

    read_options: ReadOptions
    request: ColumnRequest
    declared_types: Mapping[str, str]
    """The `column_types` of this call."""
    stored_types: Mapping[str, pa.DataType]
    stored_text: TextSchema

    @classmethod
    def from_options(cls, read_options: ReadOptions, request: ColumnRequest) -> TextContext:
        stored_types = {}
        stored_text = TextSchema()
        if request.schema:
            stored_types = {column.name: column.type for column in request.schema.columns}
            stored_text = request.schema.text or stored_text
        if request.is_inverse:
            stored_text = TextSchema(column_names=stored_text.column_names)
        declared_types = dict(read_options.column_types or ())
        return cls(
            read_options, replace(request, schema=None), declared_types, stored_types, stored_text
        )

    @property
    def missing_values(self) -> Collection[str]:
        return self.request.missing_texts

    @property
    def column_names(self) -> tuple[str, ...] | None:
        """The names of the fields of a file without a header, if they are known."""
        return self.read_options.column_names or self.stored_text.column_names

    @property
    def default_decimal_mark(self) -> str | None:
        return self.read_options.decimal or self.stored_text.decimal_option

    def is_scaled(self, name: str) -> bool:
        return not self.request.is_unscaled(name)

    def is_unused(self, name: str) -> bool:
        """Return whether the job neither reads the column nor stores its type."""
        is_fit = self.request.fit_options is not None
        return not is_fit and not self.is_scaled(name) and not self.is_required(name)

    def is_required(self, name: str) -> bool:
        """Return whether the job reads the column even if it is not numeric."""
        patterns = self.request.required_names
        return patterns is None or any(
            is_match(name, pattern) for pattern in patterns if pattern != ALL_COLUMNS
        )

    def is_key(self, name: str) -> bool:
        """Return whether `name` is a group key whose distinct notations must stay distinct."""
        if self.get_declared_type(name):
            return False
        if self.get_expected_type(name) is not None:
            return self.get_stored_column(name).is_numeric_key
        options = self.request.fit_options
        return options is not None and any(is_match(name, pattern) for pattern in options.key_names)

    def get_stored_column(self, name: str) -> TextColumn:
        return self.stored_text.columns.get(name, _UNKNOWN_COLUMN)

    def get_declared_type(self, name: str) -> str | None:
        return self.declared_types.get(name) or self.get_stored_column(name).declared_type

    def get_time_format(self, name: str) -> str | None:
        return split_column_type(self.get_declared_type(name) or "")[1]

    def get_expected_type(self, name: str) -> pa.DataType | None:
        """Return the declared or stored type of a column, or None if it is to be inferred."""
        if declared_type := self.get_declared_type(name):
            type_name, _ = split_column_type(declared_type)
            return _TEMPORAL_TYPES.get(type_name) or pa.type_for_alias(type_name)
        if name not in self.stored_types:
            return None
        dtype = _get_text_equivalent(self.stored_types[name])
        if dtype == pa.string() and name in self.request.explicit_names and self.is_scaled(name):
            return None  # an alias scales it like another column
        return dtype

    def get_stored_decimal_mark(self, name: str) -> str | None:
        """Return the column's mark in the training data, unless `decimal` overrides it."""
        if self.read_options.decimal not in (None, self.stored_text.decimal_option):
            return None
        return self.get_stored_column(name).decimal_mark

    def get_stored_unit(self, name: str) -> str | None:
        """Return the unit that the column's values must have, or None if any will do."""
        unit = self.get_stored_column(name).unit
        if unit is not None or self.request.is_inverse or self.get_declared_type(name):
            return unit
        # The numbers of a typed source have no unit.
        return "" if is_number_type(self.get_expected_type(name)) else None


def is_number_type(dtype: pa.DataType | None) -> bool:
    return dtype is not None and (types.is_integer(dtype) or types.is_floating(dtype))


def _get_text_equivalent(dtype: pa.DataType) -> pa.DataType | None:
    """Return the type in which text is read for a stored type, or None if there is none."""
    if types.is_dictionary(dtype):
        return _get_text_equivalent(dtype.value_type)
    if dtype in (pa.string(), pa.large_string(), pa.string_view()):
        return pa.string()
    if dtype in (pa.bool_(), pa.uint64()) or types.is_timestamp(dtype):
        return dtype
    if types.is_date(dtype):
        return pa.date32()
    if types.is_integer(dtype):
        return pa.int64()
    if types.is_floating(dtype):
        return pa.float64()
    return None
