"""The provenance check that every interface shares, and the provenance of a result."""

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from streamscale.columnar.schema import Schema
from streamscale.errors import DataError
from streamscale.messages import format_option
from streamscale.serialization.provenance import NO_PROVENANCE, Provenance
from streamscale.sources.source import Source

if TYPE_CHECKING:
    from streamscale.transform.transformer import Transformer


def validate_provenance(
    transformer: Transformer,
    sources: Iterable[Source],
    *,
    rescale: bool,
    allow_scaled: bool = False,
) -> None:
    """Raise if the provenance of a source shows that `transformer` does not apply to it.

    Data without provenance always passes.

    Args:
        rescale: Accept any column, unless an inverse finds it scaled by another scaler.
        allow_scaled: Accept the columns for which `is_scaled_by_transformer` holds. The caller
            must not scale those again.
    """
    for source in sources:
        if source.footer_record.provenance is NO_PROVENANCE:
            continue
        if transformer.is_inverse:
            _validate_same_scaler(transformer, source)
        if rescale:
            continue
        if transformer.is_inverse:
            _validate_not_original(transformer, source)
        elif allow_scaled:
            names = {
                name
                for name in transformer.names
                if not is_scaled_by_transformer(transformer, source, name)
            }
            validate_not_scaled([source], names)
        else:
            validate_not_scaled([source], transformer.index_by_name)


def validate_not_scaled(sources: Iterable[Source], names: Collection[str]) -> None:
    """Raise if one of the columns `names` is already scaled in one of `sources`."""
    for source in sources:
        scaled_names = [
            name
            for name in source.footer_record.scalers
            if name in names and name in source.schema.fields
        ]
        if scaled_names:
            raise DataError(
                f"column {scaled_names[0]!r} of {source.label} is already scaled; use the "
                f"original data, or pass {format_option('rescale', True)} to scale it again"
            )


def is_scaled_by_transformer(transformer: Transformer, source: Source, name: str) -> bool:
    """Return whether `source` is a file whose column `name` was last scaled by this scaler.

    The record of a query or a table may describe only some of its rows.
    """
    scalers = source.footer_record.scalers.get(name, [])
    return source.location is not None and scalers[-1:] == [transformer.identity]


def derive_provenance(
    transformer: Transformer, provenance: Provenance, schema: Schema, changed_names: Collection[str]
) -> Provenance:
    """Return the `provenance` of data with `schema`, updated for the `changed_names`."""
    if transformer.is_inverse:
        return provenance.record_inverse(changed_names)
    skipped_names = [
        name
        for name, field in schema.fields.items()
        if field.type_name and name not in transformer.index_by_name
    ]
    scaled_names = [name for name in changed_names if name not in transformer.count_only_names]
    return provenance.record_transform(scaled_names, transformer.identity, skipped_names)


def _validate_same_scaler(transformer: Transformer, source: Source) -> None:
    """Raise if a column to invert was last scaled by another scaler."""
    for name, scaler_stack in source.footer_record.scalers.items():
        if (
            name in transformer.index_by_name
            and name in source.schema.fields
            and scaler_stack[-1] != transformer.identity
        ):
            raise DataError(
                f"column {name!r} of {source.label} was scaled by the scaler {scaler_stack[-1]}, "
                f"and this is {transformer.identity}; invert it with the scaler that was saved "
                "for it"
            )


def _validate_not_original(transformer: Transformer, source: Source) -> None:
    """Raise if a column to invert is already in its original units."""
    fields = source.schema.fields
    provenance = source.footer_record.provenance
    if source.location is not None:
        provenance = provenance.complete(fields)
    for plan in transformer.plans:
        if plan.name not in fields or not plan.steps:
            continue
        if plan.name in provenance.inverted:
            state = "was already inverted"
        # An alias, such as a prediction, is in scaled units though no transform wrote it.
        elif plan.name in provenance.unscaled and plan.name not in transformer.aliases:
            state = "was not scaled"
        else:
            continue
        raise DataError(
            f"column {plan.name!r} of {source.label} {state}, so it is in original units; leave "
            f"it out with {format_option('exclude', plan.name)}, or pass "
            f"{format_option('rescale', True)} if its values were replaced by scaled ones"
        )
