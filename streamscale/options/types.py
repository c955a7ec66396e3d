"""The argument types of the public functions, for type checkers and editors."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    import numpy as np
    import polars as pl


class Shaped(Protocol):
    """A frame, a table or an array, in memory or on disk."""

    @property
    def shape(self) -> tuple[Any, ...]: ...


class ArrowStream(Protocol):
    def __arrow_c_stream__(self) -> object: ...


class ArrowDataset(Protocol):
    def scanner(self) -> object: ...


class Executor(Protocol):
    """A `concurrent.futures.Executor` or a Dask client."""

    @property
    def submit(self) -> Callable[..., Any]: ...


type Path = str | os.PathLike[str]
type Row = Mapping[Any, Any]
type InMemoryData = Shaped | ArrowStream | pl.LazyFrame | Row | Sequence[Row]
type DataSource = Path | Sequence[Path] | ArrowDataset | InMemoryData

type Name = str | int
type Names = Name | Iterable[Name]
"""Column names or globs."""
type Method = str | Mapping[str, str] | Mapping[int, str]
type Filter = str | pl.Expr
type Missing = float | str | Iterable[float | str]
type Probabilities = float | Iterable[float]
type Lines = int | str | range | Iterable[int | str | range]
type FloatType = Literal["float16", "float32", "float64"] | type[Any] | np.dtype[Any] | pl.DataType
