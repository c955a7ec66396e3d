"""Files that are transformed as they are read, so that `scan` with `over` streams."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from streamscale.columnar.schema import Schema
from streamscale.execution.workers import Workers
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.options.read import ReadOptions
from streamscale.sources.dataset import Dataset
from streamscale.sources.section_layout import SectionLayout
from streamscale.sources.source import Source
from streamscale.transform.batch_transformer import AffineBatchTransformer, build_output_schema
from streamscale.transform.file_sections import FileSections
from streamscale.transform.sections import iter_section_batches
from streamscale.transform.transformer import Transformer


@fast_dataclass(frozen=False, kw_only=True)
class TransformedSource(Source):
    """The rows of the file `original` after `transformer`."""

    original: Source
    transformer: Transformer
    layout: SectionLayout

    def iter_batches(
        self, field_names: Sequence[str] | None, index_range: range | None, thread_count: int
    ) -> Iterator[pa.RecordBatch]:
        original = self.original
        transformer = self.transformer
        if field_names is not None:
            names = dict.fromkeys([*field_names, *transformer.names, *transformer.key_names])
            field_names = [name for name in names if name in original.schema.fields]
        rows = self.layout.get_rows([original], index_range)
        items = iter_section_batches(
            transformer,
            original,
            original.iter_batches(field_names, index_range, thread_count),
            fits_in_memory=False,
            file_sections=FileSections(transformer, self.layout, rows),
        )
        batch_transformer = AffineBatchTransformer(transformer, original)
        with original.add_label_to_errors():
            for batch, sections in items:
                yield batch_transformer.transform_batch(batch, sections=sections)


def transform_sources(
    transformer: Transformer, dataset: Dataset, sources: Sequence[Source], thread_count: int
) -> list[Source]:
    """Read the keys of `dataset`, and return its conformed `sources` with `transformer` applied."""
    with Workers(ReadOptions(threads=thread_count)) as workers:
        layout = SectionLayout.from_sources(dataset.sources, transformer.over, workers)
    output_schemas = {
        schema: Schema.from_arrow(build_output_schema(transformer, schema.arrow))
        for schema in {source.schema for source in sources}
    }
    return [
        TransformedSource(
            **source.copy_base_fields(output_schemas[source.schema]),
            original=source,
            transformer=transformer,
            layout=layout,
        )
        for source in sources
    ]
