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
from gaussjax.fitting.problem import Options
from gaussjax.fitting.result import Fit, Status
from gaussjax.gaussian import Canonical, Gaussian, Masked
from gaussjax.geometry import kl_divergence, mahalanobis_radius, product
from gaussjax.linear import LinearGaussian, conditional
from gaussjax.mixture import Mixture, n_unconstrained
from gaussjax.statistics import Statistics
from gaussjax.structures import LowRank
from gaussjax.unconstrained import Unconstrained, constrain, unconstrain
