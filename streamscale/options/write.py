"""The options for writing outputs, and for updating a scaler."""

from streamscale.fast_dataclasses import fast_dataclass
from streamscale.options.fields import declare_option
from streamscale.options.value_types import (
    BOOLEAN,
    build_choice_type,
    build_integer_type,
    parse_text,
    require_valid,
)

CODECS = ("none", "snappy", "zstd", "gzip", "lz4", "brotli")


def _parse_codec(value: object) -> str:
    codec = parse_text(value).lower()
    if codec == "uncompressed":
        return "none"
    require_valid(codec in CODECS)
    return codec


_CODEC = build_choice_type(*CODECS)._replace(parse=_parse_codec, metavar="CODEC")
_BYTE_COUNT = build_integer_type(1)._replace(flag_syntax="size", metavar="SIZE")


@fast_dataclass
class WriteOptions:
    """How outputs are written."""

    overwrite: bool = declare_option(BOOLEAN, "Replace an existing output.", default=False)
    compression: str | None = declare_option(
        _CODEC, f"The compression codec: {', '.join(CODECS)}.", default_text="that of the input"
    )
    rescale: bool = declare_option(
        BOOLEAN,
        "Scale columns that are already scaled, or invert columns that are not.",
        default=False,
    )
    part_size: int | None = declare_option(
        _BYTE_COUNT, "Write a directory of files of about this many bytes each."
    )


@fast_dataclass
class TransformWriteOptions(WriteOptions):
    """How outputs are written with an existing scaler."""

    incremental: bool = declare_option(
        BOOLEAN, "Write only the outputs of new or changed source files.", default=False
    )


@fast_dataclass
class UpdateOptions:
    """How an update treats the files that a scaler has already counted."""

    incremental: bool = declare_option(
        BOOLEAN, "Skip the files that the scaler has already counted.", default=False
    )
    allow_expired: bool = declare_option(
        BOOLEAN, "Keep the rows of counted files that are gone or were replaced.", default=False
    )
