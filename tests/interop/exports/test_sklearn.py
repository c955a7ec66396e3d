import pickle

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from sklearn import preprocessing
from sklearn.utils.validation import check_is_fitted

import streamscale as ss
from streamscale.errors import OptionError
from tests.interop.exports import cases
from tests.interop.exports.cases import build_matrix
from tests.oracles import fit_peer

pytestmark = pytest.mark.filterwarnings("error")

TRAIN_MATRIX = build_matrix(cases.TRAIN, ["count", "skewed", "mixed"])


@pytest.mark.parametrize("name", cases.OPTIONS)
def test_pickled_export_matches_transform_without_streamscale(name):
    scaler = cases.SCALARS[name].scaler
    pickled = pickle.dumps(scaler.to_sklearn())
    assert b"streamscale" not in pickled
    exported = pickle.loads(pickled)
    frame = cases.FINITE.to_pandas()[scaler.columns].astype(float)
    check_is_fitted(exported)
    expected = scaler.transform(frame, dtype="float64")
    assert_allclose(exported.transform(frame), expected, rtol=1e-9, atol=1e-9)
    assert list(exported.get_feature_names_out()) == scaler.columns


@pytest.mark.parametrize(
    ("options", "peer"),
    [
        ({}, preprocessing.StandardScaler()),
        ({"feature_range": (-1, 2)}, preprocessing.MinMaxScaler((-1, 2))),
        ({"method": "minmax", "clip": True}, preprocessing.MinMaxScaler(clip=True)),
        ({"method": "maxabs"}, preprocessing.MaxAbsScaler()),
        ({"method": "robust"}, preprocessing.RobustScaler()),
        ({"method": "power"}, preprocessing.PowerTransformer()),
        (
            {"method": "quantile", "n_quantiles": 9},
            preprocessing.QuantileTransformer(n_quantiles=9),
        ),
        (
            {"method": "quantile", "n_quantiles": 9, "output_distribution": "normal"},
            preprocessing.QuantileTransformer(n_quantiles=9, output_distribution="normal"),
        ),
    ],
    ids=str,
)
def test_simple_method_exports_the_matching_sklearn_class(options, peer):
    exported = ss.fit(TRAIN_MATRIX, **options).to_sklearn()
    assert type(exported) is type(peer)
    assert exported.get_params() == peer.get_params()
    scaled = exported.transform(TRAIN_MATRIX)
    assert_allclose(scaled, fit_peer(peer, TRAIN_MATRIX).transform(TRAIN_MATRIX), atol=1e-3)
    assert_allclose(exported.inverse_transform(scaled), TRAIN_MATRIX, atol=1e-6)


@pytest.mark.parametrize("name", ["standard", "clip", "mixed"])
def test_reordered_columns_are_matched_by_name_or_rejected(name):
    scaler = cases.SCALARS[name].scaler
    frame = cases.TRAIN.to_pandas()[scaler.columns]
    exported = scaler.to_sklearn()
    if name == "mixed":
        assert_allclose(exported.transform(frame.iloc[:, ::-1]), exported.transform(frame))
    else:
        with pytest.raises(ValueError, match="same order"):
            exported.transform(frame.iloc[:, ::-1])


def test_exported_vectors_and_norms_accept_a_matrix():
    rows = np.array([[3.0, 4.0], [1.0, 90.0]])
    scaler = cases.VECTORS["quantile"].scaler
    assert_allclose(scaler.to_sklearn().transform(rows), scaler.transform(rows))
    exported = ss.fit(pa.table({"v": [[1.0]]}), method={"v": "l2"}).to_sklearn()
    assert type(exported) is preprocessing.Normalizer
    assert_allclose(exported.transform(rows[:1]), [[0.6, 0.8]])


def test_minmax_with_large_offset_keeps_precision():
    rows = build_matrix(cases.SCALARS["far from zero"].train, ["x"])
    scaler = ss.fit(rows, method="minmax")
    assert_allclose(scaler.to_sklearn().transform(rows), scaler.transform(rows), atol=1e-9)


@pytest.mark.parametrize(
    ("case", "pattern"),
    [
        (cases.UNSEEN, "groups"),
        (cases.SCALARS["sentinels"], "missing_values of 'whole'"),
        (cases.SCALARS["power far from zero"], "power.*'x'"),
        (cases.SCALARS["two norm groups"], "norm.*columns="),
        (cases.SCALARS["clip(low=0) | log1p | quantile(n=40)"], "tied quantiles"),
    ],
)
def test_unsupported_scaler_raises(case, pattern):
    with pytest.raises(OptionError, match=f"scikit-learn.*{pattern}"):
        case.scaler.to_sklearn()


@pytest.mark.parametrize("operation", cases.OUTSIDE)
def test_value_outside_domain_raises(operation):
    with np.errstate(divide="ignore"), pytest.raises(ValueError, match=r"infinity|positive"):
        cases.OUTSIDE[operation].scaler.to_sklearn().transform(pa.table({"x": [2.0, -5.0]}))


def test_exported_fill_replaces_sentinels():
    rows = np.array([[1, -1], [9999, 2], [np.nan, 8], [3, 0]])
    scaler = ss.fit(rows, "fill(median) | standard", missing_values=[9999, -1])
    assert_allclose(scaler.to_sklearn().transform(rows), scaler.transform(rows))


def test_binary_column_does_not_change_exported_class():
    frame = cases.TRAIN.select(["mixed"]).to_pandas().assign(flag=[0, 1] * 60)
    scaler = ss.fit(frame, feature_range=(-1, 1))
    exported = scaler.to_sklearn()
    assert type(exported) is preprocessing.MinMaxScaler
    assert_allclose(exported.transform(frame), scaler.transform(frame), atol=1e-12)
