"""Migration of scaler files from earlier format versions to the current one."""

from typing import Any

# Version 1 stored these options even if the user did not set them.
_VERSION_1_DEFAULTS = {
    "feature_range": [0.0, 1.0],
    "quantile_range": [25.0, 75.0],
    "n_quantiles": 1000,
    "output_distribution": "uniform",
}
# Before version 3, these exact sentences in "left" served as the codes.
_SKIP_CODE_BY_REASON = {
    "no values in the training data": "no_values",
    "integers beyond ±2⁵³, which float64 would merge": "integer_precision",
}


def migrate_document(document: dict[str, Any]) -> dict[str, Any]:
    """Convert a scaler file of an earlier version to the current version."""
    if document["version"] == 1:
        document = _migrate_version_1(document)
    return _migrate_version_2(document)


def _migrate_version_2(old: dict[str, Any]) -> dict[str, Any]:
    skip_codes = {
        name: _SKIP_CODE_BY_REASON[reason]
        for name, reason in old["left"].items()
        if reason in _SKIP_CODE_BY_REASON
    }
    # These quantiles are training values. `decode_sketches` converts them, since that needs NumPy.
    old = dict(old)
    quantiles = old.pop("pictures")
    old["sketches"] = {
        "encoding": "quantiles",
        "size": quantiles["knots"],
        "table": quantiles["table"],
    }
    return old | {"version": 3, "schema": None, "skip_codes": skip_codes}


def _migrate_version_1(old: dict[str, Any]) -> dict[str, Any]:
    options = {
        name: value
        for name, value in old["options"].items()
        if value != _VERSION_1_DEFAULTS.get(name)
    }
    for name in ("method", "missing_values"):
        options[name] = [list(rule) for rule in options[name].items()]
    return old | {
        "version": 2,
        "options": options,
        "pictures": {"knots": 0, "table": ""},
        "columns": list(map(_migrate_version_1_column, old["columns"])),
        # Version 1 has no key types. A text key is cast to the type that it is compared with.
        "groups": {name: {"type": "text", "keys": keys} for name, keys in old["groups"].items()},
        "paths": [{"name": name, "path": path} for name, path in old["paths"].items()],
    }


def _migrate_version_1_column(old: dict[str, Any]) -> dict[str, Any]:
    """Convert the sentinels and the output type to steps."""
    column = dict(old)
    steps = []
    if sentinels := column.pop("missing_values"):
        steps.append({"step": "mask", "sentinels": sentinels})
    for step in old["steps"]:
        if old["groups"] is not None:  # in version 1, every step was then fitted by group
            step = step | {"by_group": True}
        steps.append(step)
    steps.append({"step": "cast", "type": column.pop("output_type")})
    return column | {"steps": steps, "bundle": None, "may_be_flag": False, "prepared": {}}
