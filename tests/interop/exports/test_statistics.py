import polars as pl
import pytest

import streamscale as ss

FRAME = pl.DataFrame({"k": list("aabb"), "x": [0.0, 4.0, 10.0, 30.0]})


@pytest.mark.parametrize(
    ("method", "offset", "scale"),
    [
        ("minmax(-1, 1)", 15, 15),
        ("fill(0) | minmax | affine(1, -2)", 30, -60),
        ("none", 0, 1),
        ("affine(0, 2) | clip(high=5) | minmax | squash(1)", 0, 5),
        ("log1p", None, None),
    ],
)
def test_offset_and_scale_describe_linear_pipeline_or_last_affine_step(method, offset, scale):
    assert ss.fit(FRAME, method).stats["offset", "scale"].rows() == [(offset, scale)]


def test_group_statistics_include_stateless_operations():
    group_stats = ss.fit(FRAME, "minmax | affine(1, 2)", by="k").group_stats
    assert group_stats["k", "offset", "scale"].rows() == [("a", 4, 8), ("b", 30, 40)]
    assert ss.fit(FRAME, "affine(1, 2)", by="k").group_stats["scale"].to_list() == [2, 2]
