"""The rules for combining `over=` with other operations and options."""

from collections.abc import Collection

from streamscale.errors import OptionError
from streamscale.messages import format_option_name
from streamscale.options.pipeline import Pipeline


def find_over_keys(pipelines: Collection[Pipeline]) -> tuple[str, ...]:
    """Return the key columns of the operations with `over=`, or raise if they differ."""
    operations = [operation for pipeline in pipelines for operation in pipeline if operation.over]
    for operation in operations[1:]:
        if set(operation.over) != set(operations[0].over):
            raise OptionError(
                f"{operations[0]} and {operation} have different keys, and a scaler has one over; "
                "use a scaler for each"
            )
    return operations[0].over if operations else ()


def validate_over_pipeline(
    pipeline: Pipeline, *, has_groups: bool, has_weights: bool, clips: bool
) -> None:
    """Raise OptionError if `over=` in `pipeline` conflicts with an operation or a fit option.

    `has_groups`, `has_weights` and `clips` are whether `by`, `weights` and `clip` are set.
    """
    over_index = next((index for index, operation in enumerate(pipeline) if operation.over), None)
    if over_index is None:
        return
    over_operation = pipeline[over_index]
    if has_weights:
        raise OptionError(
            f"{format_option_name('weights')} cannot be used with {over_operation}, which counts "
            "each row once"
        )
    if has_groups and clips:
        raise OptionError(
            f"{over_operation} cannot be used with both {format_option_name('by')} and "
            f"{format_option_name('clip')}; omit one of them"
        )
    for index, operation in enumerate(pipeline):
        if operation.is_norm:
            raise OptionError(f"{operation} and {over_operation} cannot be in one method")
        if operation.is_stateless:
            continue
        if index > over_index:
            raise OptionError(
                f"{operation} is fitted on the training data, so it cannot follow "
                f"{over_operation}; put it first, or use an operation with over or with fixed "
                "settings, such as fill(0)"
            )
        if has_groups:
            raise OptionError(
                f"{operation} is fitted for each group of {format_option_name('by')}, so it "
                f"cannot precede {over_operation}; use a scaler for each"
            )
