"""The paths and schema of an array's columns, which are named "0", "1" and so on.

Both are computed on demand. For 100,000 columns they take longer to build than a sparse matrix
takes to fit.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property

from streamscale.model.serialized_schema import SerializedSchema


class ArrayPaths(Mapping[str, tuple[str, ...]]):
    """`Model.paths` for an array with `width` columns."""

    def __init__(self, width: int) -> None:
        self._width = width

    def __len__(self) -> int:
        return self._width

    def __iter__(self) -> Iterator[str]:
        return map(str, range(self._width))

    def __getitem__(self, name: str) -> tuple[str, ...]:
        return self._path_by_name[name]

    @cached_property
    def _path_by_name(self) -> dict[str, tuple[str, ...]]:
        return {name: (name,) for name in self}


class ArraySchema(SerializedSchema):
    """`Model.serialized_schema` for an array with `width` columns of type `dtype`."""

    text = None

    def __init__(self, width: int, dtype: str) -> None:
        self._width = width
        self._dtype = dtype

    @cached_property
    def columns(self) -> bytes:
        import pyarrow as pa

        types = dict.fromkeys(ArrayPaths(self._width), pa.type_for_alias(self._dtype))
        return bytes(pa.schema(types).serialize())

    @cached_property
    def partition_keys(self) -> bytes:
        import pyarrow as pa

        return bytes(pa.schema([]).serialize())
