"""Importing this loads a job's kernels, so that processes forked afterwards start at once."""

from pathlib import Path
from tempfile import TemporaryDirectory

import streamscale as ss
from tests.storage.faults import make_files

with TemporaryDirectory() as directory:
    ss.scale(make_files(Path(directory, "in")), Path(directory, "out"), threads=1)
