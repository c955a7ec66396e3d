"""A dataset's schema as a scaler stores it. Loading a scaler must not import pyarrow."""

import base64
from collections.abc import Mapping
from typing import Any

from streamscale.fast_dataclasses import fast_dataclass
from streamscale.model.text_schema import TextSchema


@fast_dataclass
class SerializedSchema:
    """A `DatasetSchema` whose `columns` and `partition_keys` are Arrow IPC schema messages."""

    columns: bytes
    partition_keys: bytes
    text: TextSchema | None

    def to_json(self) -> dict[str, Any]:
        return {
            "columns": base64.b64encode(self.columns).decode(),
            "partition_keys": base64.b64encode(self.partition_keys).decode(),
            "text": None if self.text is None else self.text.to_json(),
        }

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> SerializedSchema:
        """Raise ValueError or TypeError for a document that `to_json` cannot have returned."""
        if document.keys() != {"columns", "partition_keys", "text"}:
            raise ValueError("'schema' must have the entries columns, partition_keys and text")
        columns = base64.b64decode(document["columns"], validate=True)
        partition_keys = base64.b64decode(document["partition_keys"], validate=True)
        text = None
        if document["text"] is not None:
            text = TextSchema.from_json(document["text"])
        return cls(columns, partition_keys, text)
