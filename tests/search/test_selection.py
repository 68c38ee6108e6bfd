import jax
import numpy as np
import pandas as pd
import pytest

import gaussjax as gj
from tests.helpers import (
    CENTRES,
    KEY,
    blobs,
    close,
    dataset,
    log_likelihood,
    needs_shared,
    reference,
)

X = blobs(0, 0.6 * CENTRES, (100, 90, 82))[0]
KINDS = ("full", "tied")


@pytest.mark.parametrize("criterion", ["bic", "icl"])
def test_the_true_model_is_chosen(criterion, capsys):
    options = {"progress": True, "n_init": 20} if criterion == "icl" else {}
    best = gj.select(KEY, X, covariance=KINDS, criterion=criterion, **options)
    assert (best.n_components, best.covariance, best.fit.mixture.means.shape) == (3, "tied", (3, 2))
    close(best.fit.bic, -2 * log_likelihood(best.fit.mixture, X) + 11 * np.log(len(X)), 1e-5)
    table = pd.DataFrame(best.table)
    assert len(table) == 18
    assert table.loc[table[criterion].idxmin(), "n_components"] == 3
    assert ("18/18" in capsys.readouterr().err) == (criterion == "icl")
    assert "tied, K = 3" in repr(best)


def test_held_out_likelihood_chooses_and_then_refits_on_all_rows():
    best = gj.select(KEY, X, range(1, 4), "tied", criterion="heldout")
    assert (best.n_components, best.fit.n_rows) == (3, len(X))


def test_a_floored_component_buys_no_better_bic():
    best = gj.select(KEY, np.vstack([X[:268], np.tile(X[0], (4, 1))]), covariance="full")
    assert (best.n_components, best.fit.floored.any()) == (3, False)


def test_the_summary_leads_with_the_winner_and_more_components_than_rows_score_nothing():
    weights = np.arange(len(X)) < 7
    best = gj.select(KEY, X, covariance="full", criterion="icl", sample_weight=weights)
    assert np.isnan(best.table["icl"]).tolist() == [False] * 7 + [True] * 2
    assert np.nanargmin(best.table["icl"]) + 1 != best.n_components
    assert repr(best).splitlines()[1].startswith(f"  full, K = {best.n_components}:")


def test_select_says_why_it_cannot_be_traced():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: gj.select(KEY, x))(X)


@needs_shared
def test_bic_is_as_good_as_mclusts_on_old_faithful():
    best = gj.select(KEY, dataset("faithful"), covariance=KINDS)
    assert best.fit.bic <= reference("selection")["faithful"]["bic"] + 0.01
