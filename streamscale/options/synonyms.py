"""Suggestions for an unknown option, including the names that other libraries use."""

from collections.abc import Collection
from difflib import get_close_matches

# Synonyms are written in lower case and without separators.
_SYNONYMS = {
    "by": "groupby group groups groupcols groupcolumns groupkey partitionby per key keys",
    "column_names": "names newcolumns",
    "column_types": "dtypes types schema schemaoverrides",
    "columns": "include includes includecolumns only select subset usecols cols features variables",
    "decimal": "dec decimalcomma decimalpoint",
    "exclude": "drop dropcolumns ignore omit skipcolumns excludecolumns passthrough",
    "header": "hasheader",
    "label": "target targets targetcol targetcolumn y labelcol labelcolumn labelcols response",
    "method": "methods scaler strategy norm withmean withstd",
    "missing_values": "navalues nullvalues nanvalues nodata sentinel sentinels missing na",
    "on_unseen": "handleunknown",
    "overwrite": "force replace",
    "progress": "verbose progressbar",
    "seed": "randomstate randomseed",
    "separator": "sep delimiter delim",
    "skip_lines": "skiprows",
    "threads": "njobs jobs workers numworkers maxworkers nthreads numthreads numproc cores",
    "weights": "sampleweight sampleweights weightcol",
    "where": "filter filters query condition predicate",
}


def suggest_option(name: str, valid_names: Collection[str]) -> str | None:
    """Return the option among `valid_names` that `name` most likely means, if there is one."""
    normalized_name = name.lower().replace("_", "").replace("-", "")
    option_by_alias = {option.replace("_", ""): option for option in valid_names}
    for option, synonyms in _SYNONYMS.items():
        for synonym in synonyms.split():
            option_by_alias.setdefault(synonym, option)
    # A synonym of an option that does not apply here must not match a similar, unrelated name.
    matches = get_close_matches(normalized_name, option_by_alias, n=1, cutoff=0.7)
    if matches and option_by_alias[matches[0]] in valid_names:
        return option_by_alias[matches[0]]
    return None
