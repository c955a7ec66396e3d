import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from sklearn.compose import ColumnTransformer, make_column_selector
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MaxAbsScaler,
    MinMaxScaler,
    PowerTransformer,
    QuantileTransformer,
    RobustScaler,
    StandardScaler,
)

import streamscale as ss


def generate_frame(seed, spread):
    rng = np.random.default_rng(seed)
    columns = {
        "skewed": rng.lognormal(0, spread, 200),
        "tied": rng.choice([1, 1, 3, 3, 7, 11 * spread], 200) / 7,
        "gaps": np.where(rng.random(200) < 0.1, np.nan, rng.gamma(2, 50 * spread, 200)),
    }
    return pd.DataFrame(columns)


TRAIN = generate_frame(0, 1)
TEST = pd.concat([TRAIN, generate_frame(1, 2)], ignore_index=True)
TRANSFORMERS = [
    StandardScaler(),
    StandardScaler(with_mean=False),
    StandardScaler(with_std=False),
    MinMaxScaler(),
    MinMaxScaler((-1, 2), clip=True),
    MaxAbsScaler(),
    RobustScaler(quantile_range=(10, 90), unit_variance=True),
    RobustScaler(with_centering=False, with_scaling=False),
    QuantileTransformer(n_quantiles=50),
    QuantileTransformer(n_quantiles=50, output_distribution="normal"),
    PowerTransformer(),
    PowerTransformer(standardize=False),
    PowerTransformer("box-cox"),
    make_pipeline(StandardScaler(), "passthrough", PowerTransformer(), MinMaxScaler()),
    make_pipeline(MinMaxScaler(), RobustScaler(), QuantileTransformer(n_quantiles=50)),
    make_pipeline(SimpleImputer(), FunctionTransformer(np.log1p), StandardScaler()),
]


def assert_matches(actual, expected):
    assert_allclose(np.asarray(actual, float), expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("transformer", TRANSFORMERS, ids=str)
def test_imported_scaler_matches_transformer(transformer):
    expected = transformer.fit(TRAIN).transform(TEST)
    scaler = pickle.loads(pickle.dumps(ss.from_sklearn(transformer)))
    assert scaler.columns == list(TRAIN)
    assert_matches(scaler.transform(TEST), expected)
    assert_matches(scaler.transform(TEST.to_numpy()), expected)
    assert_matches(pl.from_pandas(TEST).with_columns(scaler.to_polars()), expected)
    complete_rows = TRAIN.dropna()
    assert_allclose(
        scaler.inverse_transform(scaler.transform(complete_rows)), complete_rows, rtol=1e-6
    )


@pytest.mark.parametrize("transformer", [MinMaxScaler(), StandardScaler()], ids=str)
def test_constant_and_large_offset_columns_match(transformer):
    train = np.column_stack([1e9 + TRAIN["skewed"] / 100, np.full(200, 3.0)])
    expected = transformer.fit(train).transform(train + 0.01)
    assert_matches(ss.from_sklearn(transformer).transform(train + 0.01), expected)


@pytest.mark.parametrize(
    "selector",
    [
        ["gaps", "tied"],
        [2, 1],
        slice("tied", "gaps"),
        slice(1, 3),
        [False, True, True, False],
        make_column_selector("gaps|tied"),
    ],
    ids=range(6),
)
def test_column_transformer_selectors_determine_column_order(selector):
    train = TRAIN.assign(city="a")
    test = TEST.assign(city="b")
    transformers = [
        ("a", MinMaxScaler(), selector),
        ("b", RobustScaler(), ["skewed"]),
        ("c", MaxAbsScaler(), []),
    ]
    column_transformer = ColumnTransformer(
        transformers, remainder="passthrough", transformer_weights={"b": 3}
    )
    scaler = ss.from_sklearn(column_transformer.fit(train))
    scaled = scaler.transform(test)
    assert_matches(scaled[scaler.columns], column_transformer.transform(test)[:, :3].astype(float))
    assert list(scaler.left) == ["city"]
    assert set(scaled["city"]) == {"b"}


def test_array_columns_keep_their_indices():
    column_transformer = ColumnTransformer([("a", StandardScaler(), [2])], remainder="passthrough")
    expected = column_transformer.fit(TRAIN.to_numpy()).transform(TEST.to_numpy())
    assert_matches(
        ss.from_sklearn(column_transformer).transform(TEST.to_numpy()), expected[:, [1, 2, 0]]
    )
    named_scaler = ss.from_sklearn(column_transformer, columns=list(TRAIN))
    assert_matches(named_scaler.transform(TEST)["gaps"], expected[:, 0])


class DoublingScaler(StandardScaler):
    def transform(self, X):
        return 2 * super().transform(X)


@pytest.mark.parametrize(
    ("transformer", "error_class", "pattern"),
    [
        (DoublingScaler(), ss.UnsupportedError, "DoublingScaler"),
        (make_pipeline(StandardScaler(), Ridge()), ss.UnsupportedError, r"pipeline\[:-1\]"),
        (FunctionTransformer(np.sqrt), ss.OptionError, "FunctionTransformer.*log1p"),
        (SimpleImputer(add_indicator=True), ss.OptionError, "SimpleImputer.*indicators"),
        (
            ColumnTransformer([("a", MinMaxScaler(), [0]), ("b", RobustScaler(), [0])]),
            ss.OptionError,
            "'skewed' twice",
        ),
        (
            make_pipeline(PowerTransformer(), QuantileTransformer(n_quantiles=50)),
            ss.OptionError,
            "QuantileTransformer.*'tied'",
        ),
    ],
    ids=range(6),
)
def test_unsupported_transformer_raises(transformer, error_class, pattern):
    complete_rows = TRAIN.dropna()
    with pytest.raises(error_class, match=pattern):
        ss.from_sklearn(transformer.fit(complete_rows, complete_rows["tied"]))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_invalid_arguments_raise():
    with pytest.raises(ss.OptionError, match=r"StandardScaler.*not fitted"):
        ss.from_sklearn(make_pipeline(StandardScaler()))
    with pytest.raises(ss.UnsupportedError, match=r"\bstr\b"):
        ss.from_sklearn("scaler.pkl")
    with pytest.raises(ss.DataError, match=r"'tied'.*finite"):
        ss.from_sklearn(StandardScaler().fit(TRAIN.assign(tied=np.nan)))
    with pytest.raises(ss.OptionError, match=r"^columns.*3"):
        ss.from_sklearn(StandardScaler().fit(TRAIN.to_numpy()), columns=["a"])
    with pytest.raises(ss.OptionError, match=r"QuantileTransformer.*'skewed'"):
        ss.from_sklearn(
            QuantileTransformer(n_quantiles=9, output_distribution="normal").fit(TRAIN * 1e-9)
        )
