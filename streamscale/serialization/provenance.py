"""The record of which columns are scaled, stored under the metadata key `streamscale`."""

import base64
import json
import re
import zlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import field
from functools import lru_cache

from streamscale.errors import FormatError
from streamscale.fast_dataclasses import fast_dataclass

PROVENANCE_KEY = b"streamscale"
_TAG_PREFIX = "streamscale_provenance_"
TAG_PATTERN = re.compile(rf'"{_TAG_PREFIX}([A-Z2-7]+=*)(?:_\w+)?"')
"""Matches a quoted result of `Provenance.to_tag`, with any `_suffix`, in a plan or in SQL."""

_DECODING_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError, zlib.error)


@fast_dataclass(slots=True)
class Provenance:
    """The units of a table's columns. A column that it does not name has unknown units."""

    scalers: Mapping[str, list[str]] = field(default_factory=dict)
    """For each scaled column, the identities of the scalers applied to it, in order."""
    unscaled: frozenset[str] = frozenset()
    """The numeric columns that a transform received and did not scale."""
    inverted: frozenset[str] = frozenset()
    """The columns that an inverse returned to their original units."""
    lists_unscaled: bool = True
    """False for a record of version 1, which names only the scaled columns."""

    @classmethod
    def decode(cls, metadata: Mapping[bytes, bytes] | None) -> Provenance:
        """Read the record from Parquet key-value metadata or Arrow schema metadata."""
        if not metadata or PROVENANCE_KEY not in metadata:
            return NO_PROVENANCE
        return _parse_record(metadata[PROVENANCE_KEY])

    def encode(self) -> dict[bytes, bytes]:
        """Return the metadata entry, or no entry if nothing is known."""
        if not (self.scalers or self.unscaled or self.inverted):
            return {}
        record = {
            "version": 2,
            "columns": self.scalers,
            "unscaled": sorted(self.unscaled),
            "inverted": sorted(self.inverted),
        }
        return {PROVENANCE_KEY: json.dumps(record).encode()}

    @classmethod
    def from_tag(cls, payload: str) -> Provenance:
        """Read the record from the group of `TAG_PATTERN`."""
        try:
            return _parse_record(zlib.decompress(base64.b32decode(payload)))
        except _DECODING_ERRORS as error:
            raise FormatError("the query's record of earlier scaling is damaged") from error

    def to_tag(self) -> str:
        """Return the record as an identifier, for queries, which have no metadata."""
        record = self.encode().get(PROVENANCE_KEY, b"{}")
        return _TAG_PREFIX + base64.b32encode(zlib.compress(record)).decode()

    @classmethod
    def merge(cls, records: Iterable[Provenance]) -> Provenance:
        """Combine the records of a table's parts. A column may be both scaled and unscaled."""
        scalers: dict[str, list[str]] = {}
        unscaled: set[str] = set()
        inverted: set[str] = set()
        # The files of one output share one decoded object.
        for record in {id(record): record for record in records}.values():
            scalers |= record.scalers
            unscaled |= record.unscaled
            inverted |= record.inverted
        return cls(scalers, frozenset(unscaled), frozenset(inverted))

    def complete(self, file_columns: Iterable[str]) -> Provenance:
        """Return a file's record with the unscaled columns that version 1 omits."""
        if self.lists_unscaled:
            return self
        return Provenance(self.scalers, frozenset(file_columns).difference(self.scalers))

    def select(self, names: Collection[str]) -> Provenance:
        """Return the record of the columns in `names`."""
        scalers = {name: stack for name, stack in self.scalers.items() if name in names}
        return Provenance(
            scalers, self.unscaled.intersection(names), self.inverted.intersection(names)
        )

    def broadcast(self, name: str, names: Collection[str]) -> Provenance:
        """Return a record in which each of `names` has the units of the column `name`."""
        if name in self.scalers:
            return Provenance(dict.fromkeys(names, self.scalers[name]))
        if name in self.inverted:
            return Provenance(inverted=frozenset(names))
        return NO_PROVENANCE

    def record_transform(
        self, names: Collection[str], identity: str, skipped_names: Iterable[str] = ()
    ) -> Provenance:
        """Return the record after the scaler `identity` scales `names` but not `skipped_names`."""
        scalers = dict(self.scalers)
        for name in names:
            scalers[name] = [*scalers.pop(name, ()), identity]
        inverted = self.inverted.difference(names)
        unscaled = self.unscaled.union(skipped_names).difference(scalers, inverted)
        return Provenance(scalers, unscaled, inverted)

    def record_inverse(self, names: Collection[str]) -> Provenance:
        """Return the record after the last transform of each of `names` is undone."""
        scalers = dict(self.scalers)
        for name in names:
            if stack := scalers.pop(name, [])[:-1]:
                scalers[name] = stack
        inverted = self.inverted.union(names).difference(scalers)
        return Provenance(scalers, self.unscaled.difference(names), inverted)


NO_PROVENANCE = Provenance()


@lru_cache(16)  # the files of one output all have the same record
def _parse_record(text: bytes) -> Provenance:
    try:
        record = json.loads(text)
        columns = record.get("columns", {})
        return Provenance(
            {name: list(map(str, stack)) for name, stack in columns.items() if stack},
            frozenset(map(str, record.get("unscaled", ()))),
            frozenset(map(str, record.get("inverted", ()))),
            lists_unscaled=record.get("version") != 1,
        )
    except _DECODING_ERRORS as error:
        raise FormatError("its record of earlier scaling is damaged") from error
