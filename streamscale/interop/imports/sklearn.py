"""A model from a fitted scikit-learn transformer, Pipeline or ColumnTransformer."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from streamscale.errors import DataError, OptionError, UnsupportedError, require_extra
from streamscale.interop.imports.model import build_imported_model
from streamscale.messages import format_count, format_names
from streamscale.model.model import Model
from streamscale.model.plan import Plan
from streamscale.model.steps import Affine
from streamscale.options.fields import pop_options
from streamscale.options.fit import NO_METHOD, FitOptions

with require_extra("sklearn"):
    from sklearn.base import BaseEstimator
    from sklearn.compose import ColumnTransformer
    from sklearn.exceptions import NotFittedError
    from sklearn.frozen import FrozenEstimator
    from sklearn.pipeline import Pipeline
    from sklearn.utils.validation import check_is_fitted

    from streamscale.interop.imports.sklearn_steps import (
        CONVERTERS,
        Feature,
        build_mismatch_error,
        build_step,
    )


def from_sklearn(transformer: Any, arguments: dict[str, Any]) -> Model:
    """Return the model that gives the results of the fitted `transformer`.

    `arguments` are options of a fit. Their `columns` names the columns of a training array.
    """
    requested_names = pop_options(FitOptions, {"columns": arguments.pop("columns")}).columns
    first_transformer = _find_first_transformer(transformer)
    column_names = _resolve_column_names(first_transformer, requested_names)
    input_names = column_names or [str(index) for index in range(first_transformer.n_features_in_)]

    features = _convert_transformer(transformer, [Feature(name) for name in input_names])
    name_counts = Counter(feature.name for feature in features)
    if duplicate_names := [name for name, count in name_counts.items() if count > 1]:
        raise OptionError(
            f"a scaler transforms each column once, but the transformer outputs "
            f"{format_names(duplicate_names)} twice"
        )
    if column_names is None:  # an array's columns are identified by index, so they must not move
        features.sort(key=lambda feature: int(feature.name))
    else:  # a column that is passed through may be text
        features = [feature for feature in features if feature.operations]

    skipped_columns = dict.fromkeys(input_names, "not scaled by the transformer")
    for feature in features:
        del skipped_columns[feature.name]
    plans = [Plan(feature.name, "float64", steps=feature.steps) for feature in features]
    methods = [" | ".join(feature.operations) or NO_METHOD for feature in features]
    return build_imported_model(plans, methods, pop_options(FitOptions, arguments), skipped_columns)


def _find_first_transformer(transformer: Any) -> Any:
    """Return the transformer that received the training data."""
    if isinstance(transformer, Pipeline):
        stages = (stage for _, stage in transformer.steps if not _is_passthrough(stage))
        return _find_first_transformer(next(stages, None))
    if not isinstance(transformer, BaseEstimator):
        raise _build_unsupported_error(transformer)
    if not hasattr(transformer, "n_features_in_"):
        raise _build_not_fitted_error(transformer)
    return transformer


def _resolve_column_names(
    transformer: Any, requested_names: Sequence[str] | None
) -> Sequence[str] | None:
    """Return the names of the input columns of `transformer`, or None if they have none."""
    if hasattr(transformer, "feature_names_in_"):
        fitted_names = list(transformer.feature_names_in_)
        if requested_names is not None and list(requested_names) != fitted_names:
            raise OptionError("the transformer was fitted with column names, so omit columns=")
        return fitted_names
    column_count = transformer.n_features_in_
    if requested_names is not None and len(requested_names) != column_count:
        raise OptionError(f"columns must name all {format_count(column_count, 'column')}, in order")
    return requested_names


def _is_passthrough(transformer: Any) -> bool:
    return transformer is None or transformer == "passthrough"


def _convert_transformer(transformer: Any, features: Sequence[Feature]) -> list[Feature]:
    """Return the output features of `transformer` for the input `features`."""
    if _is_passthrough(transformer):
        return list(features)
    # Classes must match exactly, since a subclass may override `transform`.
    transformer_class = type(transformer)
    if transformer_class is FrozenEstimator:
        return _convert_transformer(transformer.estimator, features)
    if transformer_class is Pipeline:
        for _, stage in transformer.steps:
            features = _convert_transformer(stage, features)
        return list(features)
    if transformer_class is not ColumnTransformer and transformer_class not in CONVERTERS:
        raise _build_unsupported_error(transformer)

    try:
        check_is_fitted(transformer)
    except NotFittedError:
        raise _build_not_fitted_error(transformer) from None
    fitted_count = getattr(transformer, "n_features_in_", len(features))
    if fitted_count != len(features):
        raise DataError(
            f"the {transformer_class.__name__} was fitted on "
            f"{format_count(fitted_count, 'column')}, but receives {len(features)}"
        )
    if transformer_class is ColumnTransformer:
        return _convert_column_transformer(transformer, features)
    convert_feature = CONVERTERS[transformer_class]
    return [convert_feature(transformer, index, feature) for index, feature in enumerate(features)]


def _convert_column_transformer(
    column_transformer: Any, features: Sequence[Feature]
) -> list[Feature]:
    output_features = []
    weight_by_name = column_transformer.transformer_weights or {}
    for name, transformer, selector in column_transformer.transformers_:
        weight = weight_by_name.get(name)
        if weight == 0:
            raise build_mismatch_error(column_transformer, "a weight of 0")
        inputs = [features[index] for index in _resolve_selector(column_transformer, selector)]
        if not inputs or transformer == "drop":
            continue
        for feature in _convert_transformer(transformer, inputs):
            if weight is not None:
                step = build_step(Affine, 0, 1 / weight)
                feature = feature.append_operation(f"affine(0, {1 / weight})", (step,), None)
            output_features.append(feature)
    return output_features


def _resolve_selector(column_transformer: Any, selector: Any) -> list[int]:
    """Return the column indices for a `selector`: names, indices, a slice or a boolean mask."""
    names = getattr(column_transformer, "feature_names_in_", ())
    index_by_name = {name: index for index, name in enumerate(names)}
    if isinstance(selector, slice):
        start = index_by_name.get(selector.start, selector.start)
        stop = selector.stop
        if stop in index_by_name:  # a slice of names includes its end
            stop = index_by_name[stop] + 1
        selector = slice(start, stop, selector.step)
    else:
        selector = [index_by_name.get(item, item) for item in np.atleast_1d(selector).tolist()]
    all_indices = np.arange(column_transformer.n_features_in_)
    return all_indices[selector].tolist()  # type: ignore[no-any-return]


def _build_not_fitted_error(transformer: Any) -> OptionError:
    return OptionError(f"the {type(transformer).__name__} is not fitted; call its fit first")


def _build_unsupported_error(transformer: Any) -> UnsupportedError:
    supported_names = ", ".join(transformer_class.__name__ for transformer_class in CONVERTERS)
    return UnsupportedError(
        f"from_sklearn does not support a {type(transformer).__name__}; it takes a fitted "
        f"{supported_names}, or a Pipeline or ColumnTransformer of those. For a pipeline that "
        "ends in a model, pass pipeline[:-1]"
    )
