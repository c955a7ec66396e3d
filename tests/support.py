"""Constants and functions that several test modules share."""

import os
import re
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "streamscale"]

CORPUS = Path(os.environ.get("STREAMSCALE_CORPUS", ROOT.parent / "shared" / "corpus"))
needs_corpus = pytest.mark.skipif(not CORPUS.is_dir(), reason="the public test files are absent")

_BLOCK = re.compile(r"(<!-- not run:[^\n]*-->\n)?^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def append_footer_trailer(footer):
    """Return a Parquet footer with its length and the magic number after it."""
    return footer + len(footer).to_bytes(4, "little") + b"PAR1"


def read_code_blocks(page):
    """Return a page's code blocks as (language, code, whether it is marked as not run)."""
    matches = _BLOCK.findall((ROOT / page).read_text(encoding="utf-8"))
    return [(language, code, bool(mark)) for mark, language, code in matches]
