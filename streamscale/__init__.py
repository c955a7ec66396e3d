"""Feature scaling for datasets too big for memory.

`fit` computes a `Scaler` from training data, and `scale` also writes that data scaled. The modules
`streamscale.sklearn` and `streamscale.torch` have a transformer and a dataset for those libraries.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from streamscale.errors import (
    ClusterError,
    ColumnError,
    DataError,
    ExistsError,
    FormatError,
    MissingExtraError,
    NotFoundError,
    OptionError,
    StorageError,
    StreamscaleError,
    UnsupportedError,
)
from streamscale.version import __version__

if TYPE_CHECKING:
    from streamscale.api import fit, from_sklearn, from_stats, load, merge, scale
    from streamscale.diagnostics.drift.results import ColumnDrift, Drift, Finding, GroupDrift
    from streamscale.output.report import Counts, TransformReport
    from streamscale.scaler import Scaler

__all__ = [
    "ClusterError",
    "ColumnDrift",
    "ColumnError",
    "Counts",
    "DataError",
    "Drift",
    "ExistsError",
    "Finding",
    "FormatError",
    "GroupDrift",
    "MissingExtraError",
    "NotFoundError",
    "OptionError",
    "Scaler",
    "StorageError",
    "StreamscaleError",
    "TransformReport",
    "UnsupportedError",
    "__version__",
    "fit",
    "from_sklearn",
    "from_stats",
    "load",
    "merge",
    "scale",
]

# These are imported on first use, so that `--help` and `show` do not wait for NumPy.
_MODULE_BY_LAZY_NAME = {
    "ColumnDrift": "streamscale.diagnostics.drift.results",
    "Counts": "streamscale.output.report",
    "Drift": "streamscale.diagnostics.drift.results",
    "Finding": "streamscale.diagnostics.drift.results",
    "GroupDrift": "streamscale.diagnostics.drift.results",
    "Scaler": "streamscale.scaler",
    "TransformReport": "streamscale.output.report",
    "fit": "streamscale.api",
    "from_sklearn": "streamscale.api",
    "from_stats": "streamscale.api",
    "load": "streamscale.api",
    "merge": "streamscale.api",
    "scale": "streamscale.api",
}


def __getattr__(name: str) -> object:
    if name not in _MODULE_BY_LAZY_NAME:
        raise AttributeError(f"module 'streamscale' has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_LAZY_NAME[name]), name)


def __dir__() -> list[str]:
    return __all__
