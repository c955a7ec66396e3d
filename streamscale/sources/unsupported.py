"""Formats and objects that are not sources themselves, each with a way to pass its data."""

import codecs
import posixpath
from collections.abc import Collection

from streamscale.errors import FormatError, UnsupportedError
from streamscale.options.type_checks import is_instance
from streamscale.sources import csv
from streamscale.storage.location import Location
from streamscale.storage.stores import get_store

ZARR_METADATA_NAMES = ("zarr.json", ".zarray", ".zgroup")

_HEAD_BYTES = 512
_JSON_LINES = "a JSON Lines file; in Python, pass polars.scan_ndjson(path)"
_JSON = "a JSON file; in Python, pass polars.read_json(path)"
_EXCEL = "an Excel workbook; save the sheet as CSV, or in Python pass polars.read_excel(path)"
_NPZ = "a NumPy .npz archive; in Python, pass one of its arrays, numpy.load(path)[name]"
_NETCDF = "a netCDF file; in Python, pass one of its variables, xarray.open_dataset(path)[name]"
_HDF5 = "an HDF5 file; in Python, pass one of its datasets, h5py.File(path)[name]"
_ORC = "an ORC file; in Python, pass pyarrow.dataset.dataset(path, format='orc')"
_AVRO = "an Avro file; in Python, pass polars.read_avro(path)"
_PICKLE = "a pickle; in Python, load it if you trust it, and pass the frame or array"
_SQLITE = "an SQLite database; in Python, pass polars.read_database(query, sqlite3.connect(path))"
_DUCKDB = "a DuckDB database; in Python, pass duckdb.connect(path).table(name)"
_TEXT = "a text file without a known suffix; to read it as CSV, give separator, such as ','"
_BY_SUFFIX = {
    ".jsonl": _JSON_LINES,
    ".ndjson": _JSON_LINES,
    ".json": _JSON,
    ".xlsx": _EXCEL,
    ".xlsm": _EXCEL,
    ".xlsb": _EXCEL,
    ".xls": _EXCEL,
    ".npz": _NPZ,
    ".nc": _NETCDF,
    ".nc4": _NETCDF,
    ".h5": _HDF5,
    ".hdf5": _HDF5,
    ".orc": _ORC,
    ".avro": _AVRO,
    ".pkl": _PICKLE,
    ".pickle": _PICKLE,
    ".duckdb": _DUCKDB,
}
_BY_SIGNATURE = {
    b"\x89HDF\r\n": _HDF5,
    b"CDF\x01": _NETCDF,
    b"CDF\x02": _NETCDF,
    b"CDF\x05": _NETCDF,
    b"ORC\n": _ORC,
    b"ORC\x11": _ORC,
    b"Obj\x01": _AVRO,
    b"SQLite format 3\x00": _SQLITE,
    b"ARROW1\x00": "an Arrow IPC file; give it the suffix .arrow",
    b"\x93NUMPY": "a NumPy file; give it the suffix .npy",
    b"PK\x03\x04": "a ZIP archive; give it the suffix of its format, such as .csv.zip",
    b"\x1f\x8b": "a gzip file; give it the suffix of its format, such as .csv.gz",
    b'{"': _JSON_LINES,
    b"[{": _JSON,
}


def validate_file_format(file: Location, *, allow_text: bool) -> None:
    """Raise `FormatError` if a file that is not Parquet is of another recognizable format."""
    head = get_store(file).read(file, _HEAD_BYTES)
    description = _describe_suffix(file.name)
    if description == _JSON and _is_json_lines(head):
        description = _JSON_LINES
    if description is None and not allow_text:
        description = _describe_content(head)
    if description:
        raise FormatError(f"{file} is {description}")


def validate_skipped_files(files: Collection[Location]) -> None:
    """Name the format of the first recognizable file, for a directory or glob with no data."""
    if zarr_paths := [file for file in files if file.name in ZARR_METADATA_NAMES]:
        raise create_zarr_error(min(file.parent for file in zarr_paths))
    # A JSON file is often only the metadata of the others.
    for file in sorted(files, key=lambda file: (file.name.endswith(".json"), file.path)):
        if _describe_suffix(file.name) or "." not in file.name:
            validate_file_format(file, allow_text=False)


def create_zarr_error(directory: Location) -> FormatError:
    return FormatError(
        f"{directory} is a Zarr store; in Python, pass zarr.open_array(path), or for an array "
        "in a group zarr.open_group(path)[name]"
    )


def validate_container(data: object) -> None:
    """Raise `UnsupportedError` for objects that would be mistaken for an array or for a row."""
    if is_instance(data, "xarray", "Dataset") or is_instance(data, "xarray", "DataTree"):
        raise UnsupportedError(
            f"cannot scale an xarray {type(data).__name__}; pass one variable, dataset[name], or "
            "all of them as dataset.to_dataarray() with axis='variable'"
        )
    if is_instance(data, "dask.dataframe", "DataFrame") or is_instance(
        data, "dask.dataframe", "Series"
    ):
        raise UnsupportedError(
            f"cannot scale a Dask {type(data).__name__}; pass the paths of its files, or "
            "data.compute() if it fits in memory. To transform it, use "
            "data.map_partitions(scaler.transform)"
        )


def _describe_suffix(name: str) -> str | None:
    stem, suffix = posixpath.splitext(name.lower())
    if suffix in csv.CODECS:
        suffix = posixpath.splitext(stem)[1]
    return _BY_SUFFIX.get(suffix)


def _describe_content(head: bytes) -> str | None:
    for signature, description in _BY_SIGNATURE.items():
        if head.startswith(signature):
            return description
    is_utf16 = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    has_control_bytes = any(byte < 32 and byte not in b"\t\n\r" for byte in head)
    if is_utf16 or (head and not has_control_bytes):
        return _TEXT
    return None


def _is_json_lines(head: bytes) -> bool:
    first_line, _, rest = head.partition(b"\n")
    return first_line.rstrip().endswith(b"}") and rest.startswith(b"{")
