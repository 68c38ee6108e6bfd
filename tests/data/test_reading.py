import numpy as np
import pandas as pd
import polars as pl
import pytest

import gaussjax as gj
from gaussjax.core.naming import named
from tests.helpers import (
    KEY,
    blobs,
    close,
)

X, GROUPS = blobs()
NOISE = np.random.default_rng(1).standard_normal(900)


def test_any_container_gives_what_the_float_array_gives():
    whole = np.round(10 * X).astype(int)
    expected = gj.fit(KEY, whole.astype(np.float32), 3)
    nullable = pd.DataFrame(whole).astype("Int64")
    for x in (
        whole,
        whole.tolist(),
        pd.DataFrame(whole),
        nullable,
        pl.DataFrame(whole),
        np.asfortranarray(whole),
    ):
        close(named(gj.fit(KEY, x, 3), None), expected, 0)
    assert gj.mle(whole[:, 0]).mean == pytest.approx(whole[:, 0].mean())
    nullable.iloc[0, 0] = pd.NA
    gaps = [
        nullable,
        pl.DataFrame(whole).with_columns(column_0=pl.Series([None, *whole[1:, 0].tolist()])),
        np.ma.masked_where(nullable.isna(), whole),
    ]
    for x in gaps:
        close(
            expected.mixture.log_prob(x)[0],
            expected.mixture.marginal([1]).log_prob(whole[0, 1]),
            1e-5,
        )


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_the_column_at_fault_is_named(frame):
    with pytest.raises(TypeError, match=r"text.*'species'"):
        gj.fit(KEY, frame({"size": [1.0, 2, 3], "species": ["a", "b", "c"]}), 1)
    for seconds in (1.7e9 + 20 * X[:, 0], 1.7e9 + 20 * NOISE + 86_400 * GROUPS, 1.7e9 + NOISE):
        with pytest.raises(ValueError, match=r"float32.*jax_enable_x64.*'when'"):
            gj.fit(KEY, frame({"size": NOISE, "when": seconds}), 3)


def test_a_request_too_large_for_memory_is_refused():
    with pytest.raises(ValueError, match=r"[\d,]+ GB.*LowRank"):
        gj.fit(KEY, np.zeros((4, 100_000), np.float32), 2)
