"""URIs are only parsed here, never opened."""

import ntpath
import os

import pytest

from streamscale.storage.location import Location, remove_credentials


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("s3://bucket/a/", "s3://bucket/a"),
        ("S3://bucket", "s3://bucket"),
        ("s3://key:secret@bucket/a", "s3://bucket/a"),
        ("s3://key:se/cr+et@bucket/a@b", "s3://bucket/a@b"),
        ("s3://key:123/secret@bucket/a", "s3://bucket/a"),
        ("s3://key:se@cr?e=t@bucket/a", "s3://bucket/a"),
        ("s3://bucket/a@b:c/part-?.parquet", "s3://bucket/a@b:c/part-?.parquet"),
        ("s3://bucket/part-?.pq?endpoint_override=http://127.0.0.1:1", "s3://bucket/part-?.pq"),
        ("gs://anonymous@bucket/a", "gs://bucket/a"),
        ("hdfs://127.0.0.1:8020/a@b/c", "hdfs://127.0.0.1:8020/a@b/c"),
        ("abfss://box:secret@account.invalid/a?sig=secret", "abfss://box@account.invalid/a"),
        ("abfs://account@box/a?client_secret=a?secret", "abfs://account@box/a"),
        ("abfs://account@127.0.0.1:1/box/a?sig=secret", "abfs://account@127.0.0.1:1/box/a"),
    ],
)
def test_uri_is_formatted_without_credentials_or_settings(text, expected):
    location = Location.parse(text)
    assert str(location) == expected
    assert "secret" not in repr(location)
    assert remove_credentials(f"unexpected ({text})") == f"unexpected ({expected})"


def test_file_uri_is_local_path(tmp_path):
    path = tmp_path / "a b.parquet"
    assert Location.parse(path.as_uri()) == Location.parse(path)


@pytest.mark.parametrize(
    ("path", "parents"),
    [("C:/x/y", ["C:/x", "C:/", "C:/"]), ("//host/share/x", ["//host/share/", "//host/share/"])],
)
def test_windows_parents_end_at_drive_root(monkeypatch, path, parents):
    location = Location(path)
    actual = []
    with monkeypatch.context() as patch:
        patch.setattr(os, "path", ntpath)
        for _ in parents:
            location = location.parent
            actual.append(location.path)
    assert actual == parents
