"""Gaussians and Gaussian mixtures as pure JAX functions."""

from gaussjax.core.status import Status
from gaussjax.covariance.structures import LowRank
from gaussjax.data.statistics import Statistics
from gaussjax.distributions.background import BackgroundMixture
from gaussjax.distributions.comparison import (
    align,
    kl_divergence,
    l2_distance,
    product,
    wasserstein,
)
from gaussjax.distributions.conjugate import (
    MixturePrior,
    NormalInverseWishart,
    mean_posterior,
)
from gaussjax.distributions.gaussian import Canonical, Gaussian, Masked
from gaussjax.distributions.geometry import mahalanobis_radius
from gaussjax.distributions.linear import LinearGaussian, conditional
from gaussjax.distributions.mixture import Mixture, n_unconstrained
from gaussjax.distributions.posterior import Posterior
from gaussjax.distributions.sampling import Estimate
from gaussjax.distributions.student import StudentMixture, StudentT
from gaussjax.distributions.unconstrained import Unconstrained, constrain, unconstrain
from gaussjax.em.mle import mle
from gaussjax.em.online import OnlineState, online_init, online_step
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
from gaussjax.report import Summary, summary
from gaussjax.saving import load, save
from gaussjax.search.bootstrap import LikelihoodRatio, likelihood_ratio_test
from gaussjax.search.fit import fit
from gaussjax.search.selection import Selection, select
from gaussjax.search.streamed import fit_stream
from gaussjax.search.variational import VariationalFit, fit_variational

__all__ = [
    "BackgroundMixture",
    "Canonical",
    "Estimate",
    "Fit",
    "Gaussian",
    "LikelihoodRatio",
    "LinearGaussian",
    "LowRank",
    "Masked",
    "Mixture",
    "MixturePrior",
    "MixtureStatistics",
    "NormalInverseWishart",
    "OnlineState",
    "Options",
    "Parameters",
    "Posterior",
    "Selection",
    "Statistics",
    "Status",
    "StepInfo",
    "StudentMixture",
    "StudentT",
    "Summary",
    "Unconstrained",
    "VariationalFit",
    "align",
    "conditional",
    "constrain",
    "e_step",
    "em_step",
    "expected_log_joint",
    "fit",
    "fit_stream",
    "fit_variational",
    "gaussian_gradient",
    "kl_divergence",
    "l2_distance",
    "likelihood_ratio_test",
    "load",
    "m_step",
    "mahalanobis_radius",
    "mean_posterior",
    "mixture_gradient",
    "mle",
    "n_unconstrained",
    "online_init",
    "online_step",
    "optimize",
    "product",
    "run_em",
    "save",
    "select",
    "standard_errors",
    "summary",
    "to_distrax",
    "to_numpyro",
    "unconstrain",
    "wasserstein",
]
