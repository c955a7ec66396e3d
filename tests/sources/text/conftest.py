"""Fixtures for the tests of text files."""

import pytest

from tests.sources.text.support import open_file, set_block_size


@pytest.fixture(autouse=True)
def small_blocks(tune):
    set_block_size(tune, 8 << 10)


@pytest.fixture
def open_text(tmp_path):
    def write_and_open(text, name="data.csv", **options):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return open_file(tmp_path / name, **options)

    return write_and_open
