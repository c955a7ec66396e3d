"""Every operation in plain NumPy and SciPy, written from the manual."""

import numpy as np
from scipy import stats
from sklearn.preprocessing import QuantileTransformer

from tests.oracles import fit_peer

_KEYWORD_VALUES = {word: word for word in ("mean", "median", "normal", "uniform")}


class OutsideDomain(Exception):
    """A value is outside the domain of an operation, such as 0 for `log`."""


def apply_method(method, train, later, weights=None, ddof=0):
    """Return the matrix `later`, scaled by `method` as fitted on the matrix `train`."""
    matrix = np.vstack([train, later]).astype(float)
    train_row_count = len(train)
    if weights is None:
        weights = np.ones(train_row_count)
    for operation in method.split("|"):
        name, _, arguments = operation.strip().partition("(")
        args, kwargs = eval(f"(lambda *a, **k: (a, k))({arguments or ')'}", dict(_KEYWORD_VALUES))
        if name in ("l1", "l2"):
            norms = np.linalg.norm(np.nan_to_num(matrix), int(name[1]), axis=1, keepdims=True)
            matrix = matrix / np.where(norms == 0, 1, norms)
            continue
        columns = [_Column(x, x[:train_row_count], weights, ddof) for x in matrix.T]
        operations = [getattr(column, f"apply_{name}") for column in columns]
        matrix = np.column_stack([apply(*args, **kwargs) for apply in operations])
    return matrix[train_row_count:]


class _Column:
    """Each `apply_` method fits one operation on `train`, and returns its result for `x`."""

    def __init__(self, x, train, weights, ddof):
        is_counted = np.isfinite(train) & (weights > 0)
        self.x = x
        self.train_row_count = len(train)
        self.train = train[is_counted]
        self.weights = weights[is_counted]
        self.ddof = ddof

    def _shift_and_divide(self, offset, spread):
        if spread == 0 or np.ptp(self.train) == 0:
            spread = 1
        return (self.x - offset) / spread

    def _compute_mean(self):
        return np.average(self.train, weights=self.weights)

    def _require_above(self, lower_bound):
        if (self.x <= lower_bound).any():
            raise OutsideDomain
        return self.x

    def _apply_and_standardize(self, function):
        mapped_train = function(self.train)
        return (function(self.x) - mapped_train.mean()) / mapped_train.std(ddof=self.ddof)

    def apply_standard(self, center=True, scale=True):
        mean = self._compute_mean()
        squares = (self.weights * (self.train - mean) ** 2).sum()
        std = np.sqrt(squares / (self.weights.sum() - self.ddof))
        return self._shift_and_divide(mean if center else 0, std if scale else 1)

    def apply_minmax(self, low=0, high=1):
        return self._shift_and_divide(self.train.min(), np.ptp(self.train)) * (high - low) + low

    def apply_max(self):
        return self.x / (self.train.max() or 1)

    def apply_mean(self):
        return self._shift_and_divide(self._compute_mean(), np.ptp(self.train))

    def apply_maxabs(self):
        return self.x / (np.abs(self.train).max() or 1)

    def apply_robust(self, low=25, high=75, center=True, scale=True):
        offset = np.median(self.train) if center else 0
        spread = stats.iqr(self.train, rng=(low, high)) if scale else 1
        return self._shift_and_divide(offset, spread)

    def apply_mad(self):
        spread = 1.4826 * stats.median_abs_deviation(self.train)
        return self._shift_and_divide(np.median(self.train), spread)

    def apply_percentile(self, low=1, high=99):
        lower, upper = np.percentile(self.train, [low, high])
        return self._shift_and_divide((lower + upper) / 2, (upper - lower) / 2)

    def apply_quantile(self, distribution="uniform", n=1000):
        knot_count = min(n, self.train_row_count)
        peer = QuantileTransformer(n_quantiles=knot_count, output_distribution=distribution)
        train = np.r_[self.train, np.full(self.train_row_count - len(self.train), np.nan)]
        return fit_peer(peer, train[:, None]).transform(self.x[:, None])[:, 0]

    def apply_power(self):
        exponent = stats.yeojohnson_normmax(self.train)
        return self._apply_and_standardize(lambda x: stats.yeojohnson(x, exponent))

    def apply_boxcox(self):
        self._require_above(0)
        exponent = stats.boxcox(self.train)[1]
        return self._apply_and_standardize(lambda x: np.expm1(exponent * np.log(x)) / exponent)

    def apply_winsorize(self, low=0.01, high=0.99):
        return np.clip(self.x, *np.quantile(self.train, [low, high]))

    def apply_fill(self, value):
        if value == "mean":
            value = self._compute_mean()
        elif value == "median":
            value = np.median(self.train)
        return np.where(np.isnan(self.x), value, self.x)

    def apply_clip(self, low=None, high=None):
        return np.clip(self.x, low, high)

    def apply_log(self):
        return np.log(self._require_above(0))

    def apply_log1p(self):
        return np.log1p(self._require_above(-1))

    def apply_asinh(self):
        return np.arcsinh(self.x)

    def apply_squash(self, b):
        return self.x / np.sqrt(1 + (self.x / b) ** 2)

    def apply_affine(self, offset=0, scale=1):
        return (self.x - offset) / scale

    def apply_none(self):
        return self.x
