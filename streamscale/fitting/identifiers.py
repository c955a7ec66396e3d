"""Column names that indicate an identifier or a label, as opposed to a feature."""

import re

_WORD_PATTERN = re.compile(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\dA-Z_]*|\d+")
_IDENTIFIER_WORDS = {"id", "zip", "zipcode", "postcode", "postalcode"}
_LABEL_NAMES = {"label", "labels", "target", "class"}
_INDEX_NAMES = {"index", "unnamed: 0"}
# After an identifier word these name a measurement, as in `id_count` or `zip_population`.
_MEASUREMENT_WORDS = {
    *("count", "counts", "cnt", "total", "sum", "nunique", "freq", "frequency", "rate", "ratio"),
    *("mean", "avg", "median", "min", "max", "std", "score", "size", "length", "len", "age"),
    *("population", "density", "income", "area", "distance"),
}


def is_label_name(name: str) -> bool:
    """Return whether `name` is a conventional name for a model's target."""
    return name.lower() in _LABEL_NAMES


def is_identifier_name(name: str) -> bool:
    """Return whether `name` is a label's or an index's, or starts or ends with an identifier word.

    `user_id`, `VendorID`, `ID_Cliente` and `Zip Code` qualify; `uv_index` and `paid` do not.
    """
    if is_label_name(name) or name.lower() in _INDEX_NAMES:
        return True
    words: list[str] = []
    for word in map(str.lower, _WORD_PATTERN.findall(name)):
        if word == "code" and words and words[-1] + word in _IDENTIFIER_WORDS:
            words[-1] += word
        else:
            words.append(word)
    if not words:
        return False
    if words[-1] in _IDENTIFIER_WORDS:
        return True
    return words[0] in _IDENTIFIER_WORDS and _MEASUREMENT_WORDS.isdisjoint(words)
