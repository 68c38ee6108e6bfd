import re

import chex
import jax
import pytest

import gaussjax as gj
from tests.helpers import (
    KEY,
    from_labels,
    mixture,
    overlapping,
    scratch_bytes,
    shaped,
)

X, GROUPS = overlapping()


def start(covariance="full"):
    return from_labels(X, (X[:, 0] > 1).astype(int), covariance)


def test_a_second_call_compiles_nothing(compilations):
    m = start()

    @jax.jit
    @chex.assert_max_traces(1)
    def own(x, tol):
        return gj.run_em(m, x, tol=tol)

    def everything(x, tol):
        gj.m_step(gj.e_step(m, x)), gj.em_step(m, x), m.log_prob(x), m.predict(x), own(x, tol)
        gj.run_em(m, x, int(1 / tol), tol), gj.fit(KEY, x, 2, tol=tol), m.sample(KEY, 3)

    everything(X, 0.1)
    assert compilations
    compilations.clear()
    everything(X + 1, 0.01)
    assert compilations == []


def test_past_the_budget_for_a_sorted_copy_a_fit_needs_no_memory_for_its_rows(cpu):
    job = lambda x: gj.fit(KEY, x, 4).mixture
    assert scratch_bytes(job, shaped(100_000_001, 4)) < 2e7


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerators_get_large_chunks_full_precision_and_no_callback(cpu, platform):
    m = mixture(d=20)
    jobs = [m.log_prob, lambda x: gj.em_step(m, x), lambda x: gj.fit(KEY, x, 3)]
    for job in jobs:
        text = jax.export.export(jax.jit(job), platforms=[platform])(
            shaped(3_000_000, 20)
        ).mlir_module()
        products = re.findall(r"stablehlo\.dot_general.*", text)
        assert products
        assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)
        assert not re.search(r"custom_call @\w*(callback|lapack)|stablehlo\.(send|outfeed)", text)
        assert any(100_000 < int(n) < 3_000_000 for n in re.findall(r"x(\d+)xf32", text))


def test_500_row_counts_and_several_k_compile_nothing_more(compilations):
    rows = overlapping(n=700)[0]

    def everything(n, k):
        m = gj.fit(KEY, rows[:n], k, n_init=1).mixture if n % 9 == 2 else start()
        return (
            m.predict(rows[:n]),
            m.log_prob(rows[:n]),
            gj.run_em(m, rows[:n], 2),
            gj.mle(rows[:n]),
        )

    everything(200, 2)
    compilations.clear()
    for n in range(201, 701):
        everything(n, 2 + n % 4)
    assert compilations == []


def test_large_row_counts_share_their_blocks(cpu, compilations):
    rows = overlapping(n=400_000)[0]
    everything = lambda x: gj.run_em(start(), x, 2).mixture.log_prob(x)
    everything(rows)
    compilations.clear()
    for n in (100_001, 262_145, 399_999):
        everything(rows[:n])
    assert compilations == []


def test_the_lowered_step_is_small_and_factors_once(cpu):
    text = jax.jit(gj.em_step).lower(start(), shaped(300, 3)).as_text()
    assert len(re.findall(r"custom_call @lapack_\w+(potrf|trsm)", text)) == 2
    assert text.count("stablehlo.") < 1500


def test_progress_is_shown_only_when_asked_for(capsys):
    gj.fit(KEY, X, 2)
    assert capsys.readouterr().err == ""
    gj.fit(KEY, X, 2, progress=True)
    assert re.search(r"\d+ starts.*\d+ steps", capsys.readouterr().err, re.S)
