"""Types that pandas, Hugging Face and Spark declare in metadata, where Arrow sees plain numbers."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

# The keys of schema metadata under which each library stores a JSON document.
PANDAS = b"pandas"
HUGGING_FACE = b"huggingface"
SPARK = b"org.apache.spark.sql.parquet.row.metadata"

MALFORMED_DOCUMENT_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
"""The exceptions from reading a document that is absent or lacks the expected structure."""

PANDAS_COUNTS = re.compile(rb'("(?:start|stop|num_categories)":\s*)(-?\d+)(?=\s*[,}])')
"""Matches the numbers in pandas' document that differ between the files of a dataset."""

type Path = tuple[str, ...]
"""A column name, followed by the names of nested struct fields."""


class DeclaredType(NamedTuple):
    description: str
    """A noun phrase, which is reported as the reason why the column is skipped."""
    is_scalable: bool = True
    """Whether the column is scaled if it is selected by name."""


PANDAS_INDEX = DeclaredType("the pandas index")
CATEGORICAL = DeclaredType("categorical")
_CLASS_LABEL = DeclaredType("a class label")
_DURATION = DeclaredType("a duration")
# A sparse vector stores only some positions, and any row of the column may be sparse.
_SPARK_VECTOR = DeclaredType(
    "a Spark ML vector; Spark's vector_to_array makes it a list", is_scalable=False
)
_SPARK_USER_DEFINED = DeclaredType("a user-defined type of Spark", is_scalable=False)

type DeclaredTypes = Iterator[tuple[Path, DeclaredType]]


def normalize_declarations(metadata: Mapping[bytes, bytes]) -> tuple[tuple[bytes, bytes], ...]:
    """Return the entries of `metadata` that declare types, without the per-file counts."""
    documents = {key: metadata[key] for key in _PARSERS if key in metadata}
    if PANDAS in documents:
        documents[PANDAS] = PANDAS_COUNTS.sub(rb"\g<1>0", documents[PANDAS])
    return tuple(documents.items())


def parse_declared_types(metadata: Mapping[bytes, bytes]) -> dict[Path, DeclaredType]:
    """Return the declared type of each field. Malformed documents are ignored."""
    declared_types: dict[Path, DeclaredType] = {}
    for key, parse_document in _PARSERS.items():
        with suppress(*MALFORMED_DOCUMENT_ERRORS):
            declared_types.update(parse_document(json.loads(metadata[key])))
    return declared_types


def unwrap_list_feature(feature: Any) -> Any:
    """Return the innermost item of a Hugging Face feature, in any of its notations for lists."""
    if isinstance(feature, list):
        return unwrap_list_feature(feature[0])
    if feature.get("_type") in ("List", "LargeList", "Sequence"):
        return unwrap_list_feature(feature["feature"])
    return feature


def _parse_pandas_document(document: Any) -> DeclaredTypes:
    for column in document.get("columns", ()):
        path = (column.get("field_name", column["name"]),)
        if column["pandas_type"] == "categorical":
            yield path, CATEGORICAL
        elif str(column["numpy_type"]).startswith("timedelta"):
            yield path, _DURATION
    for name in document["index_columns"]:
        if isinstance(name, str):
            yield (name,), PANDAS_INDEX


def _parse_hugging_face_feature(feature: Any, path: Path = ()) -> DeclaredTypes:
    feature = unwrap_list_feature(feature)
    if feature.get("_type") == "ClassLabel":
        yield path, _CLASS_LABEL
    elif not isinstance(feature.get("_type"), str):  # a struct
        for name, child in feature.items():
            yield from _parse_hugging_face_feature(child, (*path, name))


def _parse_spark_type(spark_type: Any, path: Path = ()) -> DeclaredTypes:
    if isinstance(spark_type, str):
        if spark_type.startswith("interval"):
            yield path, _DURATION
    elif spark_type["type"] == "udt":
        is_vector = spark_type.get("class", "").endswith(".VectorUDT")
        yield path, _SPARK_VECTOR if is_vector else _SPARK_USER_DEFINED
    elif spark_type["type"] == "array":
        yield from _parse_spark_type(spark_type["elementType"], path)
    elif spark_type["type"] == "struct":
        for field in spark_type["fields"]:
            field_path = (*path, field["name"])
            ml_attribute = field.get("metadata", {}).get("ml_attr", {})
            if ml_attribute.get("type") in ("nominal", "binary"):
                yield field_path, CATEGORICAL
            yield from _parse_spark_type(field["type"], field_path)


_PARSERS: dict[bytes, Callable[[Any], DeclaredTypes]] = {
    PANDAS: _parse_pandas_document,
    HUGGING_FACE: lambda document: _parse_hugging_face_feature(document["info"]["features"]),
    SPARK: _parse_spark_type,
}
