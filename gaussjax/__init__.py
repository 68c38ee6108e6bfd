"""Gaussians and Gaussian mixtures as pure JAX functions."""

from gaussjax.core.status import Status
from gaussjax.covariance.structures import LowRank
from gaussjax.data.statistics import Statistics
from gaussjax.distributions.conjugate import (
    MixturePrior,
    NormalInverseWishart,
    StudentT,
    mean_posterior,
)
from gaussjax.distributions.gaussian import Canonical, Gaussian, Masked
from gaussjax.distributions.geometry import kl_divergence, mahalanobis_radius, product
from gaussjax.distributions.linear import LinearGaussian, conditional
from gaussjax.distributions.mixture import Mixture, n_unconstrained
from gaussjax.distributions.unconstrained import Unconstrained, constrain, unconstrain
from gaussjax.em.mle import mle
from gaussjax.em.options import Options
from gaussjax.em.steps import (
    MixtureStatistics,
    StepInfo,
    e_step,
    em_step,
    expected_log_joint,
    m_step,
    run_em,
)
from gaussjax.gradient.fisher import (
    Parameters,
    gaussian_gradient,
    mixture_gradient,
    standard_errors,
)
from gaussjax.gradient.optimize import optimize
from gaussjax.interop import to_distrax, to_numpyro
from gaussjax.iterate.result import Fit
from gaussjax.saving import load, save
from gaussjax.search.fit import fit
from gaussjax.search.selection import Selection, select
from gaussjax.search.streamed import fit_stream

__all__ = [
    "Canonical",
    "Fit",
    "Gaussian",
    "LinearGaussian",
    "LowRank",
    "Masked",
    "Mixture",
    "MixturePrior",
    "MixtureStatistics",
    "NormalInverseWishart",
    "Options",
    "Parameters",
    "Selection",
    "Statistics",
    "Status",
    "StepInfo",
    "StudentT",
    "Unconstrained",
    "conditional",
    "constrain",
    "e_step",
    "em_step",
    "expected_log_joint",
    "fit",
    "fit_stream",
    "gaussian_gradient",
    "kl_divergence",
    "load",
    "m_step",
    "mahalanobis_radius",
    "mean_posterior",
    "mixture_gradient",
    "mle",
    "n_unconstrained",
    "optimize",
    "product",
    "run_em",
    "save",
    "select",
    "standard_errors",
    "to_distrax",
    "to_numpyro",
    "unconstrain",
]
