"""Gaussians and Gaussian mixtures as pure JAX functions."""

from gaussjax.conjugate import MixturePrior, NormalInverseWishart, StudentT, mean_posterior
from gaussjax.fitting.em import (
    MixtureStatistics,
    StepInfo,
    e_step,
    em_step,
    expected_log_joint,
    m_step,
    run_em,
)
from gaussjax.fitting.fit import fit
from gaussjax.fitting.gradients import (
    Parameters,
    gaussian_gradient,
    mixture_gradient,
    standard_errors,
)
from gaussjax.fitting.optimize import optimize
from gaussjax.fitting.options import Options
from gaussjax.fitting.result import Fit, Status
from gaussjax.fitting.selection import Selection, select
from gaussjax.fitting.single import mle
from gaussjax.fitting.stream import fit_stream
from gaussjax.gaussian import Canonical, Gaussian, Masked
from gaussjax.geometry import kl_divergence, mahalanobis_radius, product
from gaussjax.interop import to_distrax, to_numpyro
from gaussjax.linear import LinearGaussian, conditional
from gaussjax.mixture import Mixture, n_unconstrained
from gaussjax.saving import load, save
from gaussjax.statistics import Statistics
from gaussjax.structures import LowRank
from gaussjax.unconstrained import Unconstrained, constrain, unconstrain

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
