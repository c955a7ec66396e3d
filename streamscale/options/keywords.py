"""The options as keywords. `python -m tests.options.keywords` writes this file."""

from collections.abc import Mapping
from typing import Any, Literal, TypedDict

from streamscale.options.types import Executor, Filter, FloatType, Lines, Missing, Name, Names


class FitOptionsKeywords(TypedDict, total=False):
    columns: Names | None
    exclude: Names | None
    label: Names | None
    ddof: int | None
    feature_range: tuple[float, float] | None
    quantile_range: tuple[float, float] | None
    n_quantiles: int | None
    output_distribution: Literal["uniform", "normal"] | None
    clip: bool | None
    winsorize: tuple[float, float] | None
    dtype: FloatType | None
    missing_values: Missing | Mapping[Any, Missing] | None
    on_inf: Literal["error", "skip"] | None
    by: Names | None
    on_unseen: Literal["error", "global"] | None
    where: Filter | None
    weights: Name | None
    axis: int | str | None


class ReadKeywords(TypedDict, total=False):
    threads: int | None
    executor: Executor | None
    progress: bool | None
    separator: str | None
    decimal: Literal[".", ","] | None
    encoding: str | None
    header: bool | None
    skip_lines: Lines | None
    column_types: Mapping[Any, Any] | None
    column_names: Names | None


class WriteKeywords(TypedDict, total=False):
    overwrite: bool | None
    compression: Literal["none", "snappy", "zstd", "gzip", "lz4", "brotli"] | None
    rescale: bool | None
    part_size: int | None


class TransformWriteKeywords(TypedDict, total=False):
    overwrite: bool | None
    compression: Literal["none", "snappy", "zstd", "gzip", "lz4", "brotli"] | None
    rescale: bool | None
    part_size: int | None
    incremental: bool | None


class ExportKeywords(TypedDict, total=False):
    columns: Names | Mapping[Any, Name] | None
    exclude: Names | None
    dtype: FloatType | Literal["original"] | None


class BatchOptionsKeywords(TypedDict, total=False):
    label: Names | None
    scale_label: bool | None
    extra: Names | None
    where: Filter | None
    shuffle: bool | None
    seed: int | None
    shuffle_bytes: int | None
    shard: tuple[int, int] | None
    drop_last: bool | None
    rescale: bool | None


class ThresholdKeywords(TypedDict, total=False):
    max_outside: float | None
    max_shift: float | None
    max_spread: float | None
    max_shape: float | None | None
    max_missing: float | None
    max_unseen: float | None
    significance: float | None


class FitKeywords(FitOptionsKeywords, ReadKeywords): ...


class ScaleKeywords(FitOptionsKeywords, ReadKeywords, WriteKeywords): ...


class TransformKeywords(ExportKeywords, ReadKeywords): ...


class TransformFilesKeywords(ExportKeywords, ReadKeywords, TransformWriteKeywords): ...


class BatchKeywords(BatchOptionsKeywords, ExportKeywords, ReadKeywords): ...


class CheckKeywords(ThresholdKeywords, ReadKeywords): ...
