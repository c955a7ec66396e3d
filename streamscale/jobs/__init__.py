"""Complete jobs, from the user's arguments to a model or output files.

The Python API and the command share them. Each kind of job has a module, so that it imports only
what it needs, and this one holds what they have in common.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

from streamscale.execution.workers import Workers
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.model.indicators import validate_indicator_names
from streamscale.options.read import ReadOptions
from streamscale.sources.column_request import ColumnRequest
from streamscale.sources.dataset import Dataset, open_dataset
from streamscale.transform.provenance import validate_provenance

if TYPE_CHECKING:
    from streamscale.transform.transformer import Transformer


@fast_dataclass
class Preview:
    """The result of a dry run."""

    files: int
    """The number of input files."""
    columns: dict[str, str]
    """The method of each column that the job would scale."""
    left: dict[str, str]
    """The reason why each other column would be skipped."""
    skipped: Sequence[str]
    """The files among the sources that are not data."""

    def to_json(self) -> dict[str, Any]:
        return {
            "files": self.files,
            "columns": self.columns,
            "left": self.left,
            "skipped": list(self.skipped),
        }


@contextmanager
def open_with_workers(
    data: Any,
    read_options: ReadOptions,
    request: ColumnRequest,
    before_parsing: Callable[[Dataset], None] | None = None,
) -> Iterator[tuple[Dataset, Workers]]:
    """Start the workers, and open `data` as a dataset with the columns in `request`.

    `before_parsing` is called with the discovered files before any text file is parsed, so that
    it can raise an error early.
    """
    with Workers(read_options) as workers:
        yield open_dataset(data, workers, request, before_parsing), workers


def validate_transform_input(transformer: Transformer, dataset: Dataset, *, rescale: bool) -> None:
    """Raise if `dataset` lacks a column of `transformer` or, unless `rescale`, is scaled."""
    dataset.validate_name_case([*transformer.names, *transformer.key_names])
    transformer.validate_dataset(dataset)
    validate_provenance(transformer, dataset.sources, rescale=rescale)
    validate_indicator_names(transformer.indicators, dataset.schema.to_arrow().names)


def connect_cluster(address: str) -> AbstractContextManager[Any]:
    """Return a context manager for a client of the Dask scheduler at `address`."""
    from streamscale.execution.cluster import connect_client

    return connect_client(address)
