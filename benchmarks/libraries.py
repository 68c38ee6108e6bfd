"""Each library's EM behind one interface: `prepare(problem)` returns `run(steps)`.

`run` takes that many EM steps from the problem's start, waits for them, and returns a function
that gives the mean log-likelihood of the result. Scoring is therefore never timed.
"""

import logging
import warnings
from dataclasses import replace

import numpy as np


def gaussjax(p, jit=False):
    import jax

    import gaussjax as gj

    x, start = jax.device_put(p.x), p.start()
    em = lambda start, x, steps: gj.run_em(start, x, steps, ridge=p.ridge or None).log_likelihood
    em = jax.jit(em) if jit else em

    def run(steps):
        log_likelihood = float(em(start, x, steps))
        return lambda: log_likelihood / len(x)

    return run


def onedal(p):
    import daal4py

    full, (k, d) = p.covariance == "full", p.means.shape
    storage = "full" if full else "diagonal"

    def run(steps):
        em = daal4py.em_gmm(
            k, "float", maxIterations=steps, accuracyThreshold=0.0, covarianceStorage=storage
        )
        spreads = [spread.reshape(-1, d).copy() for spread in p.covariances]
        found = em.compute(p.x, p.weights[None].copy(), p.means.copy(), spreads)
        assert found.nIterations[0, 0] == steps
        spreads = np.reshape(found.covariances, p.covariances.shape)
        model = replace(p, weights=found.weights[0], means=found.means, covariances=spreads)
        return lambda: model.start().log_prob(p.x).mean()

    return run


def sklearn_estimator(p, steps):
    from sklearn.mixture import GaussianMixture

    warnings.simplefilter("ignore")
    precisions = np.linalg.inv(p.covariances) if p.covariance == "full" else 1 / p.covariances
    return GaussianMixture(
        len(p.weights),
        covariance_type=p.covariance,
        tol=0,
        reg_covar=p.ridge,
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


def array_api(p):
    """scikit-learn's own EM on PyTorch's arrays, which is how it runs on a GPU."""
    import torch
    from sklearn import config_context

    x, weights, means, covariances = _torch_arrays(p)
    precisions = torch.linalg.inv(covariances) if p.covariance == "full" else 1 / covariances
    model = sklearn_estimator(p, 1)
    model.set_params(weights_init=weights, means_init=means, precisions_init=precisions)

    def run(steps):
        with config_context(array_api_dispatch=True):
            score = float(model.set_params(max_iter=steps).fit(x).lower_bound_)
        return lambda: score

    return run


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
    import torch

    x, *start = _torch_arrays(p)
    full, d = p.covariance == "full", x.shape[1]
    ridge = p.ridge * (torch.eye(d, device=x.device) if full else 1)

    def log_joint(weights, means, spreads):
        if full:
            factors = torch.linalg.cholesky(spreads)
            whitening = torch.linalg.inv(factors).mT
            distance = torch.stack(
                [((x - mean) @ w).square().sum(1) for mean, w in zip(means, whitening, strict=True)]
            )
            log_det = 2 * factors.diagonal(dim1=1, dim2=2).log().sum(1)
        else:
            distance = (1 / spreads) @ (x * x).T - 2 * (means / spreads) @ x.T
            log_det = (spreads.log() + means**2 / spreads).sum(1)
        return (weights.log() - (d * np.log(2 * np.pi) + log_det) / 2)[:, None] - distance / 2

    def run(steps):
        model = start
        for _ in range(steps):
            r = log_joint(*model).softmax(0)
            share = r / r.sum(1, keepdim=True)
            means = share @ x
            if full:
                each = zip(means, share, strict=True)
                spreads = torch.stack([((x - mean).T * s) @ (x - mean) for mean, s in each])
            else:
                spreads = share @ (x * x) - means**2
            model = r.mean(1), means, spreads + ridge
        model[0].cpu()
        return lambda: log_joint(*model).logsumexp(0).mean()

    return run


PEERS = ["onedal", "sklearn", "gmmx", "pomegranate", "torchgmm"]
LIBRARIES = {
    f.__name__: f for f in (onedal, sklearn, gmmx, pomegranate, torchgmm, pytorch, array_api)
}
