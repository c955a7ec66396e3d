"""What the plan of a polars query, or the SQL of a DuckDB relation, shows about its sources."""

import os
import re
from contextlib import suppress
from dataclasses import field
from glob import glob
from typing import TYPE_CHECKING

from streamscale.fast_dataclasses import fast_dataclass
from streamscale.serialization.provenance import TAG_PATTERN, Provenance

if TYPE_CHECKING:
    import polars as pl

_SCAN = re.compile(r"^ *(\S+) SCAN \[(.*)\]$(?:\n.*\n *INFO: \[(.*)\]$)?", re.MULTILINE)
_OMITTED_SOURCES = re.compile(r", \.\.\. \d+ other sources$")
_FILE_SCANS = ("Parquet", "Csv", "Ipc", "NDJson")
_PLAN_ROW_FILTER = re.compile(r"^ *(?:FILTER|SLICE|SELECTION)\b.*| JOIN\b", re.MULTILINE)
# A tag's node, followed by its input: all further lines with a deeper indent.
_TAGGED_SUBPLAN = re.compile(
    rf"^( *)\[null\.alias\({TAG_PATTERN.pattern}\)\].*(?:\n\1 .*)*", re.MULTILINE
)
# In a serialized plan, which is MessagePack: the key of a path, and the header of its string.
_SERIALIZED_PATH = re.compile(rb"\x81\xa5inner(?:([\xa0-\xbf])|\xd9(.)|\xda(..))", re.DOTALL)

_SQL_LITERAL = re.compile(r"""'((?:[^']|'')*)'|"([^"]*)\"""")
_SQL_FILE_NAME = re.compile(r"\.(parquet|parq|pq|csv|tsv|arrow|feather)(\.gz|\.zst)?$")
_SQL_SCAN_ARGUMENT = re.compile(
    r"\b(?:parquet_scan|read_parquet|read_csv\w*)\s*\(\s*(\[.*?\]|'.*?')", re.IGNORECASE | re.DOTALL
)
_SQL_STRING = re.compile(r"'(?:[^']|'')*'")
_SQL_ROW_FILTER = re.compile(r"\b(?:WHERE|JOIN|LIMIT|QUALIFY|HAVING|EXCEPT)\b.*", re.IGNORECASE)


@fast_dataclass(frozen=False)
class QuerySources:
    """The files that a query is known to read."""

    file_groups: list[list[str]] = field(default_factory=list)
    """The files of each path, directory or glob that the query names."""
    tagged_files: list[str] = field(default_factory=list)
    """The files that it reads through a transform, whose tag supersedes their provenance."""
    tags: list[Provenance] = field(default_factory=list)
    """The provenance of each result of a transform that it reads."""
    is_complete: bool = False
    """Whether it reads no other file."""
    row_filters: str = ""
    """The text of the parts of the query that may omit rows of those files."""


def add_provenance_tag(query: pl.LazyFrame, provenance: Provenance) -> pl.LazyFrame:
    """Record `provenance` in the plan, as the name of a column that the optimizer removes."""
    import polars as pl

    tag = provenance.to_tag()
    return query.with_columns(pl.lit(None).alias(tag)).drop(tag)


def inspect_polars_query(query: pl.LazyFrame) -> QuerySources:
    plan = query.explain(optimized=False)
    sources = QuerySources(row_filters="\n".join(_PLAN_ROW_FILTER.findall(plan)))
    sources.is_complete = plan.count(" SCAN ") == len(_SCAN.findall(plan))
    for subplan in _TAGGED_SUBPLAN.finditer(plan):
        sources.tags.append(Provenance.from_tag(subplan[2]))
        for scan in _SCAN.finditer(subplan[0]):
            paths, is_complete = _list_shown_paths(scan)
            sources.tagged_files += paths
            sources.is_complete &= is_complete

    scans = list(_SCAN.finditer(_TAGGED_SUBPLAN.sub("", plan)))
    if any(", " in scan[2] for scan in scans):
        sources.file_groups = list(
            map(expand_source, dict.fromkeys(_list_serialized_sources(query)))
        )
    expanded_files = {os.path.abspath(path) for group in sources.file_groups for path in group}
    for scan in scans:
        paths, is_complete = _list_shown_paths(scan)
        sources.is_complete &= is_complete
        if not expanded_files.issuperset(map(os.path.abspath, paths)):
            sources.file_groups.append(paths)
    if sources.tags:  # the serialized plan also lists the sources below a tag
        tagged_files = set(sources.tagged_files)
        groups = sources.file_groups
        sources.tagged_files += [path for g in groups if tagged_files & set(g) for path in g]
        sources.file_groups = [group for group in groups if tagged_files.isdisjoint(group)]
    return sources


def inspect_sql_query(sql: str) -> QuerySources:
    patterns = [text for text in _list_sql_literals(sql) if _SQL_FILE_NAME.search(text)]
    for argument in _SQL_SCAN_ARGUMENT.findall(sql):
        patterns += _list_sql_literals(argument)
    return QuerySources(
        file_groups=[expand_source(pattern) for pattern in dict.fromkeys(patterns)],
        tags=[Provenance.from_tag(tag) for tag in TAG_PATTERN.findall(sql)],
        row_filters="\n".join(_SQL_ROW_FILTER.findall(_SQL_STRING.sub("", sql))),
    )


def _list_sql_literals(sql: str) -> list[str]:
    return [single.replace("''", "'") or double for single, double in _SQL_LITERAL.findall(sql)]


def _list_shown_paths(scan: re.Match[str]) -> tuple[list[str], bool]:
    """Return the paths that a scan node prints, and whether it reads no others."""
    file_format, listed, detail = scan.groups(default="")
    shown, omission_count = _OMITTED_SOURCES.subn("", listed or detail)
    paths = [shown] if os.path.exists(shown) else shown.split(", ")
    # polars prints at most two paths, so further commas are inside a file name.
    is_complete = file_format in _FILE_SCANS and not omission_count and shown.count(", ") < 2
    return [path for path in paths if path], is_complete


def _list_serialized_sources(query: pl.LazyFrame) -> list[str]:
    """Return each path, directory or glob that was passed to a scan in `query`.

    Of more than two files `explain` prints only the first, whereas `serialize` keeps them all.
    """
    import polars as pl

    serialized = b""
    with suppress(pl.exceptions.PolarsError):  # it holds a function that cannot be pickled
        serialized = query.serialize()
    patterns = []
    for header in _SERIALIZED_PATH.finditer(serialized):
        length = header[1][0] & 0x1F if header[1] else int.from_bytes(header[2] or header[3])
        patterns.append(os.fsdecode(serialized[header.end() : header.end() + length]))
    return patterns


def expand_source(pattern: str) -> list[str]:
    """Return the local files that a path, a directory or a glob names."""
    pattern = os.path.expanduser(pattern.removeprefix("file://"))
    if os.path.isfile(pattern):
        return [pattern]
    if os.path.isdir(pattern):
        paths = [os.path.join(pattern, p) for p in glob("**", root_dir=pattern, recursive=True)]
    else:
        paths = glob(pattern, recursive=True)
    return sorted(filter(os.path.isfile, paths))
