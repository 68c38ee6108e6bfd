import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from scipy import stats
from scipy.special import logsumexp

import gaussjax as gj
from tests.helpers import CENTRES, COMMON, KEY, blobs, close, from_labels, overlapping

X, GROUPS = blobs(sizes=(200, 120, 80))


def wishart():
    return gj.NormalInverseWishart.from_scale([1.0, 2.0], 0.3, 4.0, [[2.0, 0.5], [0.5, 3.0]])


@pytest.mark.parametrize("covariance", COMMON)
def test_unused_components_weigh_nothing_in_any_units(covariance):
    fit = gj.fit_variational(KEY, X, 8, covariance=covariance)
    assert fit.converged
    close(np.sort(fit.mixture.weights), np.array([0, 0, 0, 0, 0, 0.2, 0.3, 0.5]), 0.01)
    scaled = gj.fit_variational(KEY, 1e-5 * X + 1e-3, 8, covariance=covariance)
    close(scaled.lower_bound + X.size * np.log(1e-5), fit.lower_bound, 2e-3)


def test_clusters_far_apart_are_not_widened_by_the_prior():
    m = gj.fit_variational(KEY, blobs(0, 1000 * CENTRES)[0], 8).mixture
    close(m.components.variance[m.weights > 0], np.ones((3, 2)), 0.25)


def test_with_one_component_the_bound_is_the_evidence(x64):
    fit = gj.fit_variational(KEY, X, 1, prior=wishart(), weight_prior="dirichlet")
    close(fit.lower_bound, wishart().log_evidence(X))
    close(fit.predictive.log_prob(X), wishart().update(X).predictive().log_prob(X))


@pytest.mark.parametrize("weight_prior", ["dirichlet", "dirichlet_process"])
def test_the_bound_never_falls_and_is_what_draws_from_the_posterior_give(weight_prior, x64):
    x, groups = overlapping(n=60, d=2)
    options = {"prior": wishart(), "weight_prior": weight_prior, "concentration": 1.5}
    fit = gj.fit_variational(KEY, x, 2, init=from_labels(x, groups), accelerate=False, **options)
    assert (np.diff(fit.history) > -1e-9).all()

    # The bound is Σₙ ln Σ_k exp E[ln p(xₙ, k)] − E[ln q − ln prior], here by SciPy's densities.
    draws, q, prior = fit.posterior.sample(KEY, 3000), fit.posterior.components, wishart()
    means, covariances = np.asarray(draws.means), np.asarray(draws.covariances)

    def log_density(k, mean, count, dof, matrix):
        gaps = means[:, k] - np.asarray(mean)
        distance = (gaps * np.linalg.solve(covariances[:, k], gaps[..., None])[..., 0]).sum(1)
        spread = stats.invwishart(float(dof), matrix).logpdf(covariances[:, k].T)
        return (spread + np.log(count) - count * distance / 2).mean()

    kl = sum(
        log_density(k, q.mean[k], q.mean_count[k], q.dof[k], q.scale_matrix[k])
        - log_density(k, prior.mean, 0.3, 4, prior.scale_matrix)
        for k in range(2)
    )
    sizes, joint = np.asarray(fit.posterior.concentration), np.asarray(draws.log_joint(x[None]))
    if weight_prior == "dirichlet":
        betas = [(stats.beta(*sizes[:, 0]), stats.beta(1.5, 1.5))]
    else:  # There the sticks leave a rest, which the draws share out.
        betas = [(stats.beta(*pair), stats.beta(1, 1.5)) for pair in sizes]
        first, second = (own for own, _ in betas)
        logs = first.expect(np.log), first.expect(lambda v: np.log1p(-v)) + second.expect(np.log)
        joint = joint - np.log(draws.weights)[:, None] + logs
    kl -= sum(own.entropy() + own.expect(before.logpdf) for own, before in betas)
    assert abs(logsumexp(joint.mean(0), 1).sum() - kl - fit.lower_bound) < 0.25
    close(np.exp(draws.log_prob(x[None])).mean(0), np.exp(fit.predictive.log_prob(x)), 0.02)


def test_it_is_the_same_when_traced_streamed_sharded_weighted_or_saved(tmp_path):
    gaps = np.where(np.arange(X.size).reshape(X.shape) % 9, X, np.nan)
    run = lambda x, **options: gj.fit_variational(KEY, x, 4, prior=wishart(), **options)
    expected, mesh = run(gaps.repeat(2, 0)), jax.make_mesh((jax.device_count(),), ("rows",))
    shards = jax.device_put(gaps.repeat(2, 0), NamedSharding(mesh, PartitionSpec("rows")))
    traced = jax.jit(jax.vmap(lambda x: run(x, sample_weight=np.full(400, 2), missing=True)))
    for fit in (traced(gaps[None]), run(lambda: [gaps, gaps]), run(shards)):
        assert fit.n_used == expected.n_used
        close(fit.lower_bound.reshape(()), expected.lower_bound, 1e-5)
    gj.save(tmp_path / "fit", expected)
    close(gj.load(tmp_path / "fit"), expected, 0)


def test_the_derivative_matches_a_refit(x64):
    (x, groups), direction = overlapping(n=60, d=2), np.random.default_rng(0).normal(size=(60, 2))
    options = {"init": from_labels(x, groups), "prior": wishart(), "tol": 1e-11}

    def value(x):
        fit = gj.fit_variational(KEY, x, 2, **options)
        return fit.lower_bound + fit.predictive.log_prob(np.ones(2))

    expected = (value(x + 1e-5 * direction) - value(x - 1e-5 * direction)) / 2e-5
    close((jax.jit(jax.grad(value))(x) * direction).sum(), expected, 1e-5)
