"""Write what `deltalake` cannot, according to the Delta protocol."""

import base64
import json
import struct
import uuid
import zlib

import pyarrow as pa
import pyarrow.parquet as pq

ROARING_ARRAY_MAGIC = 1681511377
ROARING_COOKIE = 12346


def commit_actions(table, *actions):
    log = table / "_delta_log"
    log.mkdir(parents=True, exist_ok=True)
    version = len(list(log.glob("*0*.json")))
    (log / f"{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def create_protocol(*reader_features, writer_features=()):
    features = {
        "readerFeatures": reader_features,
        "writerFeatures": [*reader_features, *writer_features],
    }
    return {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7} | features}


def create_field(name, dtype, column_id=None):
    metadata = {}
    if column_id:
        metadata["delta.columnMapping.id"] = column_id
        metadata["delta.columnMapping.physicalName"] = f"col-{column_id}"
    return {"name": name, "type": dtype, "nullable": True, "metadata": metadata}


def create_struct(*fields):
    return {"type": "struct", "fields": fields}


def create_metadata(*fields, configuration=None):
    return {
        "metaData": {
            "id": str(uuid.UUID(int=1)),
            "format": {"provider": "parquet", "options": {}},
            "schemaString": json.dumps(create_struct(*fields)),
            "partitionColumns": [],
            "configuration": configuration or {},
        }
    }


def write_data_file(table, name, rows, **options):
    """Write a Parquet file and return its `add` action."""
    table.mkdir(parents=True, exist_ok=True)
    rows = pa.table(rows)
    pq.write_table(rows, table / name, **options)
    return {
        "add": {
            "path": name,
            "partitionValues": {},
            "size": (table / name).stat().st_size,
            "modificationTime": 1,
            "dataChange": True,
            "stats": json.dumps({"numRecords": len(rows)}),
        }
    }


def delete_rows(table, added, row_indices, storage_type="u"):
    """Commit a deletion vector for the file of an `add` action, and return the new action."""
    bitmap = serialize_bitmap(row_indices)
    descriptor = {
        "storageType": storage_type,
        "sizeInBytes": len(bitmap),
        "cardinality": len(row_indices),
    }
    if storage_type == "i":
        padding = bytes(-len(bitmap) % 4)
        descriptor["pathOrInlineDv"] = base64.z85encode(bitmap + padding).decode()
    else:
        identifier = uuid.uuid4()
        path = table / f"ab/deletion_vector_{identifier}.bin"
        path.parent.mkdir(exist_ok=True)
        header = b"\x01" + frame_bitmap(serialize_bitmap([0]))  # the vector of another file
        path.write_bytes(header + frame_bitmap(bitmap))
        descriptor["offset"] = len(header)
        descriptor["pathOrInlineDv"] = "ab" + base64.z85encode(identifier.bytes).decode()
        if storage_type == "p":
            descriptor["pathOrInlineDv"] = path.as_uri()
    removed = {key: added["add"][key] for key in ("path", "deletionVector") if key in added["add"]}
    updated = {"add": added["add"] | {"deletionVector": descriptor}}
    commit_actions(table, {"remove": removed | {"dataChange": True}}, updated)
    return updated


def frame_bitmap(bitmap):
    return struct.pack(">I", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))


def serialize_bitmap(row_indices):
    """Return a 64-bit Roaring bitmap with one array container, for indices below 65,536."""
    count = len(row_indices)
    header = struct.pack("<IQI", ROARING_ARRAY_MAGIC, 1, 0)
    container = struct.pack("<IIHHI", ROARING_COOKIE, 1, 0, count - 1, 16)
    return header + container + struct.pack(f"<{count}H", *sorted(row_indices))
