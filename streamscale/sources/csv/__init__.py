"""Delimited text as Arrow batches.

`text` reads a file's lines, `layout` finds the table among them, and `table` parses it in blocks,
in parallel (`fields`, `kernels`). A type must hold for every row of every file, so `dataset` first
parses all files (`scanning`), and then resolves each column once from their `evidence` and from the
stored schema (`context`, `resolution`). The parsed blocks are cached in a `spool`, which both
passes read. A column whose fields repeat stays compact (`columnar.compact`) up to the output.
"""

import re

CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_CODEC_SUFFIX = f"({'|'.join(map(re.escape, CODECS))})"
_CSV_SUFFIX = re.compile(rf"\.[ct]sv{_CODEC_SUFFIX}?\Z", re.IGNORECASE)
_TEXT_SUFFIX = re.compile(
    rf"(\.([ct]sv|txt|data?|tab|psv)({_CODEC_SUFFIX}|\.zip)?|\.zip)\Z", re.IGNORECASE
)


def has_csv_suffix(file_name: str) -> bool:
    """Return whether `file_name` is that of a CSV or TSV file, plain or compressed."""
    return _CSV_SUFFIX.search(file_name) is not None


def has_text_suffix(file_name: str) -> bool:
    """Return whether a file is read as delimited text if the user gives its `file_name`."""
    return _TEXT_SUFFIX.search(file_name) is not None


def strip_text_suffix(file_name: str) -> str:
    """Return `file_name` without a suffix such as `.csv` or `.txt.gz`."""
    return _TEXT_SUFFIX.sub("", file_name)
