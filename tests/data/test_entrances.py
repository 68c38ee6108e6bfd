"""Every way in for users' rows reads them alike."""

import jax
import numpy as np
import pandas as pd
import pytest

import gaussjax as gj
from gaussjax import plot
from gaussjax.sklearn import GaussianMixture
from tests.helpers import KEY, close, from_labels, overlapping

X, GROUPS = overlapping()
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])
M = gj.run_em(from_labels(X, GROUPS), FRAME, 200).mixture
G = M.component(0)
WISHART = gj.NormalInverseWishart.from_scale(FRAME.mean(), 1.0, 5.0, FRAME.cov())
CHANNEL = gj.LinearGaussian(np.eye(3), 0.0, G)


def drawn(x):
    ax = plot.ellipses(M, x)
    plot.plt.close(ax.figure)
    return np.ma.filled(ax.collections[0].get_offsets(), 0)


# These take NaN as a missing value.
WITH_GAPS = {
    "log_prob": M.log_prob,
    "log_joint": M.log_joint,
    "responsibilities": M.responsibilities,
    "predict": M.predict,
    "impute": M.impute,
    "Gaussian.log_prob": G.log_prob,
    "Gaussian.impute": G.impute,
    "Canonical.log_prob": G.to_canonical().log_prob,
    "e_step": lambda x: gj.e_step(M, x),
    "em_step": lambda x: gj.em_step(M, x),
    "run_em": lambda x: gj.run_em(M, x, 3),
    "fit": lambda x: gj.fit(KEY, x, 2, init=M),
    "mixture_gradient": lambda x: gj.mixture_gradient(M, x),
    "stream": lambda x: gj.fit_stream(KEY, lambda: [x[:99], x[99:]], 2, init=M, max_iter=2),
    "stream of dicts": lambda x: gj.fit_stream(KEY, lambda: [{"x": x}], 2, init=M, max_iter=2),
    "plot": drawn,
}
ENTRANCES = WITH_GAPS | {
    "whiten": G.whiten,
    "mahalanobis": G.mahalanobis,
    "condition_on_mask": lambda x: G.condition_on_mask(np.array([True, False, True]), x),
    "gaussian_gradient": lambda x: gj.gaussian_gradient(G, x),
    "standard_errors": lambda x: gj.standard_errors(M, x),
    "optimize": lambda x: gj.optimize(M, x, max_iter=2),
    "mean_posterior": lambda x: gj.mean_posterior(G, 1.0, x),
    "update": WISHART.update,
    "log_evidence": WISHART.log_evidence,
    "StudentT.log_prob": WISHART.predictive().log_prob,
    "posterior": lambda y: CHANNEL.posterior(G, y),
}


@pytest.mark.parametrize("name", ENTRANCES)
def test_frames_go_by_name_and_masks_are_gaps(name):
    enter = ENTRANCES[name]
    close(enter(FRAME[["c", "a", "b"]]), enter(FRAME), 0)
    with pytest.raises(ValueError, match="lacks the column 'b'"):
        enter(FRAME.rename(columns={"b": "z"}))
    with pytest.raises(TypeError, match="text"):
        enter(FRAME.assign(b="word"))
    if name in WITH_GAPS:
        gaps = np.arange(X.size).reshape(X.shape) % 11 == 0
        masked = np.ma.masked_equal(np.where(gaps, -999.0, X), -999.0)
        for x in (masked, list(masked)):
            close(enter(x), enter(np.where(gaps, np.nan, X)), 0)


def test_the_estimator_reads_masks_and_refuses_reordered_frames():
    gaps = np.arange(X.size).reshape(X.shape) % 11 == 0
    masked = np.ma.masked_equal(np.where(gaps, -999.0, X), -999.0)
    means = lambda x: GaussianMixture(2, random_state=0).fit(x).means_
    close(means(list(masked)), means(masked.filled(np.nan)), 0)
    with pytest.raises(ValueError, match="same order"):
        GaussianMixture(2, random_state=0).fit(FRAME).predict(FRAME[["c", "a", "b"]])


TIMES = 1.7e9 + 5 * X[:, :1]
NEAR = gj.Mixture.from_variances([1.0], np.float32([[1.7e9]]), [25.0])
BLURRED = {
    "from_variance": lambda: gj.Gaussian.from_variance([1.7e9 + 30], 25.0),
    "from_covariance": lambda: gj.Gaussian.from_covariance([1.7e9 + 30], [[25.0]]),
    "from_factors": lambda: gj.Gaussian.from_factors([1.7e9 + 30], [[3.0]], 16.0),
    "from_variances": lambda: gj.Mixture.from_variances([1.0], [[1.7e9 + 30]], [25.0]),
    "from_information": lambda: gj.Canonical.from_information([(1.7e9 + 30) / 25], [[0.04]]),
    "from_scale": lambda: gj.NormalInverseWishart.from_scale([1.7e9 + 30], 1, 3, [[25.0]]),
    "offset": lambda: gj.LinearGaussian([[1.0]], [1.7e9 + 30], gj.Gaussian.from_variance(0, 25)),
    "log_prob": lambda: NEAR.log_prob(TIMES),
    "whiten": lambda: NEAR.component(0).whiten(TIMES),
    "Statistics": lambda: gj.Statistics.from_data(TIMES),
    "mean_posterior": lambda: gj.mean_posterior(NEAR.component(0), 25.0, TIMES),
    "mle": lambda: gj.mle(TIMES),
    "run_em": lambda: gj.run_em(NEAR, TIMES),
    "select": lambda: gj.select(KEY, TIMES),
    "stream": lambda: gj.fit_stream(KEY, lambda: [TIMES], 1),
}


@pytest.mark.parametrize("name", BLURRED)
def test_float64_that_float32_would_blur_is_refused(name):
    with pytest.raises(ValueError, match="jax_enable_x64"):
        BLURRED[name]()


def test_names_follow_blocks_and_files_and_compile_nothing(tmp_path, compilations):
    def use(frame):
        first, _, last = frame.columns
        m = gj.run_em(from_labels(X, GROUPS), frame, 3).mixture
        gj.save(tmp_path / "m", m.condition(last, [1.0]).marginal([first]))
        return gj.load(tmp_path / "m"), m.predict(frame)

    assert use(FRAME)[0].columns == ("a",)
    compilations.clear()
    part, _ = use(FRAME.set_axis(["x", "y", "z"], axis=1))
    assert (part.columns, compilations) == (("x",), [])
    close(M.regress(["c", "a"], FRAME[["a", "c"]]), M.regress([2, 0], X[:, [2, 0]]), 0)


@pytest.mark.parametrize(
    "call",
    [
        lambda: gj.fit(X, KEY, 2),
        lambda: gj.fit(0, X, 2),
        lambda: gj.fit(KEY, X, "2"),
        lambda: gj.fit(KEY, None, 2),
        lambda: gj.run_em(gj.run_em(M, X, 0), X),
        lambda: gj.run_em(M, X, prior=WISHART),
        lambda: gj.m_step(M),
        lambda: gj.kl_divergence(G, X),
        lambda: gj.optimize(M, X, "adam"),
        lambda: gj.save(M, "path"),
        lambda: gj.constrain(M),
        lambda: M.sample(0),
        lambda: gj.Statistics.from_data(X).merge(X),
        lambda: gj.fit_stream(KEY, lambda: [(X, GROUPS)], 2),
    ],
)
def test_an_argument_of_the_wrong_kind_is_told_what_is_wanted(call):
    with pytest.raises(TypeError, match=r"Pass |must be a |must be one of|comes first|Yield x"):
        call()


def test_a_mixture_stays_a_density_when_its_own_leaves_are_trained():
    m = jax.tree.map(lambda a: a, M)
    vars(m)["weights"] = 7.7 * M.weights
    assert not m.is_valid()
    close((m.log_prob(X), m.mean), (M.log_prob(X), M.mean), 1e-6)
