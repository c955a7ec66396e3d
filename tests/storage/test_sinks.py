import errno
import os
import sys
import threading
from functools import partial

import numpy as np
import pytest

import streamscale as ss
from streamscale.storage.location import Location
from streamscale.storage.sinks import open_sink


def write_random_segments(path, thread_count):
    """Write segments with sizes near the sink's thresholds, and return the expected content."""
    rng = np.random.default_rng(thread_count)
    location = Location.parse(path)
    sizes = rng.choice([0, 1, 4095, 4096, 300_000, 1 << 20, (1 << 20) + 1, 4_500_000], 24)
    segments = [np.frombuffer(rng.bytes(size), np.uint8) for size in sizes]
    with open_sink(location, location, thread_count, syncs_early=True) as sink:
        for segment in segments:
            if rng.random() < 0.3:
                sink.write(segment)
            else:
                sink.write_deferred(len(segment), partial(np.copyto, src=segment))
        assert sink.tell() == sizes.sum()
    return b"".join(segments)


@pytest.mark.parametrize("thread_count", [1, 2, 32])
@pytest.mark.parametrize("missing_names", ["", "O_DIRECT", "O_DIRECT pwrite"])
def test_segments_of_any_size_are_written_in_order(
    tmp_path, monkeypatch, thread_count, missing_names
):
    for name in missing_names.split():
        monkeypatch.delattr(os, name, raising=False)
    assert (
        write_random_segments(tmp_path / "file", thread_count) == (tmp_path / "file").read_bytes()
    )


@pytest.mark.skipif(not hasattr(os, "pwrite"), reason="there are no positioned writes")
def test_short_writes_are_continued(tmp_path, monkeypatch):
    pwrite = os.pwrite
    monkeypatch.setattr(
        os, "pwrite", lambda file, data, offset: pwrite(file, data[: 1 << 19], offset)
    )
    assert write_random_segments(tmp_path / "file", 8) == (tmp_path / "file").read_bytes()


@pytest.mark.skipif(not hasattr(os, "pwrite"), reason="there are no positioned writes")
def test_disk_full_on_writer_thread_is_reported(tmp_path, monkeypatch):
    def raise_disk_full(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "pwrite", raise_disk_full)
    with pytest.raises(ss.StorageError, match=r"cannot write .*file"):
        write_random_segments(tmp_path / "file", 8)


def test_failed_background_sync_is_reported(tmp_path, monkeypatch):
    if sys.platform != "linux" or not os.major(tmp_path.stat().st_dev):
        pytest.skip("only files on a block device are synced in the background")
    failures = [OSError(errno.EIO, os.strerror(errno.EIO))]

    def fail_once(descriptor):  # Linux reports a write-back error to only one sync
        if failures and threading.current_thread() is not threading.main_thread():
            raise failures.pop()

    monkeypatch.setattr(os, "fsync", fail_once)
    with pytest.raises(ss.StorageError, match=r"cannot write .*file"):
        write_random_segments(tmp_path / "file", 2)


def test_failed_fill_does_not_block_other_writers(tmp_path):
    def write_failing_file():
        with open_sink(location, location, 32) as sink:
            for number in range(9):
                sink.write_deferred(1_100_000, lambda out, number=number: 1 / (number - 2))

    location = Location.parse(tmp_path / "file")
    with pytest.raises(ZeroDivisionError):
        write_failing_file()
