"""Each library's EM behind one interface: `prepare(problem)` returns `run(steps)`.

`run` takes that many EM steps from the problem's start, waits for them, and returns a function
that gives the mean log-likelihood of the result. Scoring is therefore never timed.
"""

import logging
import warnings
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Problem:
    x: np.ndarray
    covariance: str
    weights: np.ndarray
    means: np.ndarray
    covariances: np.ndarray  # (K, D, D) if full, (K, D) if diagonal


def make_problem(n, d, k, covariance, separation=3.0):
    """Float32 rows from K overlapping clusters, and a start that is off by half a deviation.

    Along each axis the centres have a spread of `separation` deviations.
    """
    rng = np.random.default_rng(0)
    centres = separation * rng.standard_normal((k, d))
    labels = rng.integers(k, size=n)
    x = centres[labels] + rng.uniform(0.7, 1.4, (k, d))[labels] * rng.standard_normal((n, d))
    means = centres + 0.5 * rng.standard_normal((k, d))
    covariances = np.tile(np.eye(d), (k, 1, 1)) if covariance == "full" else np.ones((k, d))
    x, weights, means, covariances = (
        a.astype(np.float32) for a in (x, np.full(k, 1 / k), means, covariances)
    )
    return Problem(x, covariance, weights, means, covariances)


def gaussjax(p):
    import jax

    import gaussjax as gj

    x = jax.device_put(p.x)
    build = gj.Mixture.from_covariances if p.covariance == "full" else gj.Mixture.from_variances
    start = build(p.weights, p.means, p.covariances)

    def run(steps):
        fit = jax.block_until_ready(gj.run_em(start, x, max_iter=steps, tol=0.0))
        return lambda: fit.log_likelihood / len(x)

    return run


def sklearn_estimator(p, steps):
    from sklearn.mixture import GaussianMixture

    warnings.simplefilter("ignore")
    precisions = np.linalg.inv(p.covariances) if p.covariance == "full" else 1 / p.covariances
    return GaussianMixture(
        len(p.weights),
        covariance_type=p.covariance,
        tol=0,
        reg_covar=0,
        max_iter=steps,
        init_params="random_from_data",
        weights_init=p.weights,
        means_init=p.means,
        precisions_init=precisions,
    )


def sklearn(p):
    model = sklearn_estimator(p, 1)

    def run(steps):
        model.set_params(max_iter=steps).fit(p.x)
        return lambda: model.score(p.x)

    return run


def gmmx(p):
    import jax
    from gmmx import EMFitter, GaussianMixtureModelJax

    x = jax.device_put(p.x)
    start = GaussianMixtureModelJax.from_squeezed(p.means, p.covariances, p.weights, p.covariance)

    def run(steps):
        result = EMFitter(max_iter=steps, tol=0.0, reg_covar=0.0).fit(x, start)
        jax.block_until_ready(result.gmm)
        return lambda: result.gmm.score(x)

    return run


def _torch_arrays(p):
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    return [torch.from_numpy(a).to(device) for a in (p.x, p.weights, p.means, p.covariances)]


def pomegranate(p):
    from pomegranate.distributions import Normal
    from pomegranate.gmm import GeneralMixtureModel

    x, weights, means, covariances = _torch_arrays(p)

    def run(steps):
        parts = [
            Normal(mean.clone(), spread.clone(), covariance_type=p.covariance, check_data=False)
            for mean, spread in zip(means, covariances, strict=True)
        ]
        model = GeneralMixtureModel(parts, priors=weights.clone(), check_data=False).to(x.device)
        for _ in range(steps):  # The body of its `fit`, without the early stop.
            model.summarize(x)
            model.from_summaries()
        model.priors.cpu()
        return lambda: model.log_probability(x).mean()

    return run


def torchgmm(p):
    from torchgmm.bayes.core import cholesky_precision
    from torchgmm.bayes.gmm import GaussianMixtureModel, GaussianMixtureModelConfig
    from torchgmm.bayes.gmm.lightning_module import GaussianMixtureLightningModule

    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    x, weights, means, covariances = _torch_arrays(p)

    def run(steps):
        # Its estimator takes no starting covariances, so this drives the training module itself,
        # which also spares it the trainer's overhead.
        model = GaussianMixtureModel(GaussianMixtureModelConfig(*means.shape, p.covariance))
        module = GaussianMixtureLightningModule(model, 0.0, 0.0).to(x.device)
        module.log = lambda *_, **__: None
        model.component_probs.copy_(weights)
        model.means.copy_(means)
        model.precisions_cholesky.copy_(cholesky_precision(covariances, p.covariance))
        for _ in range(steps):
            module.on_train_epoch_start()
            module.nonparametric_training_step(x, 0)
            module.nonparametric_training_epoch_end()
        model.means.cpu()
        return lambda: model.forward(x)[1].mean()

    return run


def pytorch(p):
    """EM as one would write it directly in PyTorch: the baseline on a GPU."""
    from torch.distributions import Independent, MultivariateNormal, Normal

    x, *start = _torch_arrays(p)
    full = p.covariance == "full"

    def log_joint(weights, means, spreads):
        law = (
            MultivariateNormal(means, spreads)
            if full
            else Independent(Normal(means, spreads.sqrt()), 1)
        )
        return weights.log() + law.log_prob(x[:, None])

    def run(steps):
        model = start
        for _ in range(steps):
            r = log_joint(*model).softmax(1).T
            share = r / r.sum(1, keepdim=True)
            means = share @ x
            d = x - means[:, None]
            weighted = share[..., None] * d
            model = r.mean(1), means, weighted.mT @ d if full else (weighted * d).sum(1)
        model[0].cpu()
        return lambda: log_joint(*model).logsumexp(1).mean()

    return run


PEERS = ["sklearn", "gmmx", "pomegranate", "torchgmm"]
LIBRARIES = {f.__name__: f for f in (gaussjax, sklearn, gmmx, pomegranate, torchgmm, pytorch)}
