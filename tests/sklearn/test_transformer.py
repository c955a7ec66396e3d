import json
import pickle
import subprocess
import sys
from datetime import date

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import preprocessing
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

import streamscale as ss
from streamscale.sklearn import StreamScaler
from tests.oracles import fit_peer
from tests.support import ROOT

TRAIN = ROOT / "data" / "train.parquet"
FEATURES = ["size", "bedrooms"]


@pytest.fixture
def matrix():
    return np.random.default_rng(0).lognormal(size=(300, 3)) * [1, 10, 100]


@pytest.fixture
def houses():
    return pd.read_parquet(ROOT / "data" / "test.parquet")


@pytest.fixture(scope="module")
def scaler():
    return ss.fit(TRAIN, exclude="price")


def find_failed_checks(estimator, monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")  # or one check is skipped
    results = estimator_checks.check_estimator(estimator, on_fail=None)
    assert len(results) > 45
    return {result["check_name"] for result in results if result["status"] != "passed"}


@pytest.mark.parametrize(
    "method",
    [None, "minmax", "mean", "maxabs", "robust", "quantile", "power", "fill(0) | asinh | standard"],
)
def test_estimator_checks_pass(method, monkeypatch):
    assert not find_failed_checks(StreamScaler(method), monkeypatch)


def test_max_fails_only_the_check_without_positive_values(monkeypatch):
    assert find_failed_checks(StreamScaler("max"), monkeypatch) == {
        "check_positive_only_tag_during_fit"
    }


@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize(
    "check",
    [
        "check_dataframe_column_names_consistency",
        "check_get_feature_names_out_error",
        "check_transformer_get_feature_names_out",
        "check_transformer_get_feature_names_out_pandas",
        "check_set_output_transform",
        "check_set_output_transform_pandas",
        "check_set_output_transform_polars",
        "check_global_output_transform_pandas",
    ],
)
def test_feature_name_and_set_output_checks_pass(check):
    getattr(estimator_checks, check)("StreamScaler", StreamScaler())


@pytest.mark.parametrize(
    ("transformer", "peer"),
    [
        (StreamScaler(), preprocessing.StandardScaler()),
        (StreamScaler(feature_range=(-1, 1)), preprocessing.MinMaxScaler((-1, 1))),
        (StreamScaler("maxabs"), preprocessing.MaxAbsScaler()),
        (StreamScaler("robust"), preprocessing.RobustScaler()),
        (
            StreamScaler("quantile", n_quantiles=50),
            preprocessing.QuantileTransformer(n_quantiles=50),
        ),
        (StreamScaler("power"), preprocessing.PowerTransformer()),
    ],
)
def test_results_match_sklearn_and_invert(matrix, transformer, peer):
    matrix[3, 1] = np.nan
    scaled = transformer.fit_transform(matrix)
    assert_allclose(scaled, fit_peer(peer, matrix).transform(matrix), atol=1e-6)
    assert_allclose(transformer.inverse_transform(scaled), matrix, rtol=1e-9)


@pytest.mark.parametrize(("with_mean", "with_std"), [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("data", ["complete", "missing", "weighted"])
def test_attributes_match_standard_scaler(matrix, with_mean, with_std, data):
    matrix[:, 2] = 5
    matrix[:7, 1] = np.nan if data == "missing" else 1
    weights = np.linspace(0, 2.5, 300) ** 2 if data == "weighted" else None
    settings = {"with_mean": with_mean, "with_std": with_std}
    transformer = StreamScaler(**settings).fit(matrix, sample_weight=weights)
    peer = preprocessing.StandardScaler(**settings).fit(matrix, sample_weight=weights)
    assert_allclose(transformer.transform(matrix), peer.transform(matrix), atol=1e-12)
    for name in ("mean_", "var_", "scale_", "n_samples_seen_"):
        actual = getattr(transformer, name)
        expected = getattr(peer, name)
        assert np.shape(actual) == np.shape(expected)
        assert actual is expected is None or np.allclose(actual, expected, 1e-12, 1e-12)
        assert not hasattr(StreamScaler(), name)


def test_without_mean_and_std_is_identity(matrix):
    fitted = StreamScaler(with_mean=False, with_std=False).fit(matrix)
    assert_array_equal(fitted.transform(matrix), matrix)
    assert fitted.mean_ is fitted.var_ is fitted.scale_ is None
    assert fitted.n_samples_seen_ == 300


def test_estimator_checks_pass_on_sparse_data_without_mean(monkeypatch):
    assert not find_failed_checks(StreamScaler(with_mean=False), monkeypatch)


@pytest.mark.parametrize("container", [sparse.csr_array, sparse.csc_matrix])
@pytest.mark.parametrize("weights", [None, np.linspace(0, 2, 300)], ids=["plain", "weighted"])
def test_sparse_matrix_stays_sparse(matrix, container, weights):
    matrix[matrix < np.median(matrix, axis=0)] = 0
    peer = preprocessing.StandardScaler(with_mean=False).fit(matrix, sample_weight=weights)
    expected = peer.transform(matrix)
    expected[:, 1] = matrix[:, 1]
    fitted = StreamScaler(with_mean=False, columns=[2, 0]).fit(
        container(matrix), sample_weight=weights
    )
    scaled = fitted.transform(container(matrix))
    assert type(scaled) is container
    assert_allclose(scaled.toarray(), expected)
    with pytest.raises(ss.DataError, match="with_mean=False"):
        StreamScaler().fit(container(matrix))


def test_copy_false_scales_array_in_place(matrix):
    expected = StreamScaler().fit_transform(matrix)
    assert StreamScaler(copy=False).fit_transform(matrix) is matrix
    assert_array_equal(matrix, expected)


@pytest.mark.parametrize("norm", ["l1", "l2"])
def test_norm_spans_each_row(matrix, norm):
    peer = make_pipeline(preprocessing.StandardScaler(), preprocessing.Normalizer(norm))
    assert_allclose(
        StreamScaler(f"standard | {norm}").fit_transform(matrix), peer.fit_transform(matrix)
    )


@pytest.mark.parametrize("container", [pd.DataFrame, pl.DataFrame, pa.table])
def test_numeric_columns_are_scaled_and_others_pass_through(container):
    days = [date(2024, 1, 1), date(2024, 1, 2)]
    columns = {"zip": ["02134", "10001"], "user_id": [1, 3], "day": days, "flag": [True, False]}
    fitted = StreamScaler().fit(container(columns))
    scaled = fitted.transform(container(columns))
    assert pa.table(scaled).to_pydict() == columns | {"user_id": [-1, 1], "flag": [1, -1]}
    assert pa.table(fitted.inverse_transform(scaled)).to_pydict() == columns
    assert_array_equal(fitted.mean_, [np.nan, 2, np.nan, 0.5])
    with pytest.raises(ss.DataError, match="feature names should match"):
        fitted.transform(container(dict(reversed(columns.items()))))


def test_from_scaler_passes_text_to_next_pipeline_step(scaler, houses):
    X = houses[FEATURES].assign(city="a")
    encoder = ColumnTransformer(
        [("city", preprocessing.OneHotEncoder(), ["city"])], remainder="passthrough"
    )
    result = make_pipeline(StreamScaler.from_scaler(scaler), encoder).fit_transform(X)
    assert_array_equal(result[:, 1:], scaler.transform(houses[FEATURES]))


@pytest.mark.parametrize("name", ["scaler", "frame", "array", "given", "unfitted"])
def test_version_1_pickles_give_identical_results(name):
    samples = ROOT / "tests" / "sklearn" / "samples" / "v1"
    results = json.loads((samples / "results.json").read_text())
    frame = pd.DataFrame(results["input"]).astype({"b": "float32"})
    X = {"array": frame.to_numpy(), "given": frame[["a", "b"]].to_numpy()}.get(name, frame)
    loaded = pickle.loads((samples / f"{name}.pickle").read_bytes())
    if name == "unfitted":
        loaded = clone(loaded).fit(X)
    assert np.asarray(loaded.transform(X), float).tolist() == results[name]


def test_pickled_state_uses_stored_names(matrix):
    state = StreamScaler(columns=[2]).fit(matrix).__getstate__()
    private_names = {name for name in state if name.startswith("_")}
    released_names = {"_names", "_places", "_options", "_needs_frames", "_has_text"}
    assert private_names == released_names | {"_indicator_indices"}


def test_partial_fit_mixes_weighted_and_unweighted_batches(matrix):
    weights = np.r_[np.ones(100), np.linspace(0, 3, 100), np.ones(100)]
    transformer = StreamScaler().partial_fit(matrix[:100])
    transformer.partial_fit(matrix[100:200], sample_weight=weights[100:200]).partial_fit(
        matrix[200:]
    )
    peer = preprocessing.StandardScaler().fit(matrix, sample_weight=weights)
    assert_allclose(transformer.transform(matrix), peer.transform(matrix), atol=1e-12)
    assert transformer.fit(matrix[:10]).scaler_.rows == 10


def test_only_mergeable_methods_have_partial_fit():
    assert not hasattr(StreamScaler({"a": "robust"}), "partial_fit")
    assert not hasattr(StreamScaler(winsorize=(0.1, 0.9)), "partial_fit")


def test_quantile_methods_require_integer_weights():
    column = [[1], [2], [3]]
    fitted = StreamScaler("robust").fit(column, sample_weight=[3, 1, 1])
    assert fitted.transform(column).ravel().tolist() == [0, 1, 2]
    with pytest.raises(ss.OptionError, match="sample_weight"):
        fitted.fit(column, sample_weight=[0.5, 1, 1])


def test_unscaled_columns_pass_through():
    matrix = np.array([[1, 5, np.nan], [3, 7, np.nan]])
    fitted = StreamScaler(exclude=[0]).fit(matrix)
    scaled = fitted.transform(matrix)
    assert_array_equal(scaled, [[1, -1, np.nan], [3, 1, np.nan]])
    assert_array_equal(fitted.inverse_transform(scaled), matrix)


def test_float32_sentinel_is_found_in_mixed_frame():
    frame = pd.DataFrame({"a": np.float32([1, -999.9, 3]), "b": [0, 1, 2]})
    assert_array_equal(
        StreamScaler(missing_values=-999.9).fit_transform(frame)[:, 0], [-1, np.nan, 1]
    )


def test_grid_search_varies_method_with_other_options_fixed(houses):
    pipeline = make_pipeline(StreamScaler(feature_range=(-1, 1), n_quantiles=20), Ridge())
    grid = {"streamscaler__method": ["standard", "minmax", "robust", "quantile", "power"]}
    search = GridSearchCV(pipeline, grid, cv=3, error_score="raise")
    scores = search.fit(houses[FEATURES], houses["price"]).cv_results_["mean_test_score"]
    assert len(set(scores)) == 5
    assert search.best_score_ > 0.9


def test_column_transformer_keeps_names_and_index(houses):
    houses.index += 50
    steps = [("s", StreamScaler({"size": "minmax"}), FEATURES)]
    result = ColumnTransformer(steps).set_output(transform="pandas").fit_transform(houses)
    assert list(result.columns) == ["s__size", "s__bedrooms"]
    assert result.index.equals(houses.index)
    assert (result["s__size"].min(), result["s__size"].max()) == (0, 1)


def test_from_scaler_survives_fit_clone_and_pickle(scaler, houses):
    X = houses[FEATURES]
    y = houses["price"]
    transformer = StreamScaler.from_scaler(scaler)
    folds = cross_validate(make_pipeline(transformer, Ridge()), X, y, cv=2, return_estimator=True)
    copies = [
        clone(transformer),
        pickle.loads(pickle.dumps(transformer)),
        clone(transformer).partial_fit(X),
    ]
    for variant in [transformer, *copies, *(pipeline[0] for pipeline in folds["estimator"])]:
        assert_array_equal(variant.transform(X), scaler.transform(X))
        assert_array_equal(variant.transform(X.to_numpy()), scaler.transform(X))
        assert list(variant.get_feature_names_out()) == FEATURES


@pytest.mark.parametrize("container", [pd.DataFrame, pl.DataFrame, pa.table])
def test_from_scaler_matches_frame_columns_by_name(scaler, container):
    row = {"bedrooms": [3.0], "size": [2000.0]}
    result = (
        StreamScaler.from_scaler(scaler).set_output(transform="pandas").transform(container(row))
    )
    assert result.iloc[0].to_dict() == scaler.transform({"bedrooms": 3, "size": 2000})


def test_from_scaler_passes_extra_columns_after_fit(scaler, houses):
    transformer = StreamScaler.from_scaler(scaler)
    with pytest.raises(ss.ColumnError, match="call fit"):
        transformer.transform(houses)
    houses = houses[["price", "bedrooms", "size"]]
    assert_array_equal(transformer.fit_transform(houses), scaler.transform(houses))


def test_from_scaler_selects_columns(houses):
    full_scaler = ss.fit(TRAIN)
    with pytest.raises(ss.ColumnError, match="'price'"):
        StreamScaler.from_scaler(full_scaler).fit(houses[FEATURES])
    result = StreamScaler.from_scaler(full_scaler, columns=FEATURES).fit_transform(houses[FEATURES])
    assert_array_equal(result, full_scaler.transform(houses)[FEATURES])


def test_from_scaler_with_groups_transforms_frames():
    frame = pd.DataFrame({"x": [1, 3, 10, 50], "shop": ["a", "a", "b", "b"]})
    transformer = StreamScaler.from_scaler(ss.fit(frame, by="shop"))
    assert transformer.transform(frame)["x"].tolist() == [-1, 1, -1, 1]
    assert list(transformer.fit_transform(frame).columns) == ["x", "shop"]


def test_invalid_use_raises_streamscale_errors(scaler, matrix):
    with pytest.raises(NotFittedError) as error_info:
        StreamScaler().transform(matrix)
    assert isinstance(error_info.value, ss.StreamscaleError)
    with pytest.raises(ss.OptionError, match="did you mean 'robust'"):
        StreamScaler("robst").fit(matrix)
    with pytest.raises(ss.DataError, match="could not convert"):
        StreamScaler().fit([["a"]])
    with pytest.raises(ss.DataError, match="expecting 2"):
        StreamScaler.from_scaler(scaler).transform(matrix)
    with pytest.raises(ss.UnsupportedError, match=r"^scaler"):
        StreamScaler.from_scaler("scaler.json")
    with pytest.raises(ss.UnsupportedError, match=r"^scaler"):
        StreamScaler.from_scaler(None)
    with pytest.raises(ss.OptionError, match=r"^method"):
        StreamScaler.from_scaler(scaler).set_params(method="minmax").fit(matrix[:, :2])


def test_missing_sklearn_error_names_the_extra():
    code = "import sys; sys.modules['sklearn'] = None; import streamscale.sklearn"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "MissingExtraError: sklearn is not installed" in process.stderr
    assert "[sklearn] extra" in process.stderr
