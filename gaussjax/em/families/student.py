"""Student-t mixtures: far rows weigh less in each mean and scatter, and ν is fitted too."""

from dataclasses import replace
from typing import Any, Self

import jax.numpy as jnp
from jaxtyping import Float

from gaussjax.core.arrays import Array, namespace
from gaussjax.core.numerics import safe_divide
from gaussjax.core.pytree import pytree, static
from gaussjax.data.statistics import Statistics
from gaussjax.distributions.mixture import Mixture
from gaussjax.distributions.padding import repeat_last
from gaussjax.distributions.student import StudentMixture, count_tails
from gaussjax.em.families.base import Family, Setup

# Where ν starts, and its range. At the top, a million rows can hardly tell it from a Gaussian.
FIRST_DOF, _LEAST_DOF, _MOST_DOF = 4.0, 1.0, 1000.0

# One step changes ν by at most this factor.
_TRUST = 2.0


@pytree
class Student(Family):
    """`tails` is "each", "shared" or "fixed", and `dof` is where ν starts or stays."""

    dof: Float[Array, " #k"]
    tails: str = static()

    expects_strays = True

    def adopt(self, model: Mixture) -> StudentMixture:
        xp, dof = namespace(model.weights, self.dof), self.dof
        if isinstance(model, StudentMixture) and self.tails != "fixed":
            dof = model.degrees_of_freedom
        dof = xp.broadcast_to(dof, model.weights.shape)
        return StudentMixture(**vars(model.gaussians()), degrees_of_freedom=dof, tails=self.tails)

    def padded(self, count: int) -> Self:
        return replace(self, dof=repeat_last(self.dof, count))

    def n_parameters(self, k: int) -> int:
        return count_tails(self.tails, k)

    def rows(self, statistics: Statistics) -> Float[Array, " k"]:
        return statistics.rows

    def maximise(
        self, statistics: Statistics, setup: Setup, previous: Any, whitening: Any
    ) -> tuple[Mixture, Float[Array, " k"]]:
        """ν takes a Newton step in 1 / ν. EM's own step for it would crawl when ν is large."""
        found, raised = super().maximise(statistics, setup, previous, whitening)
        if self.tails == "fixed":
            return self.adopt(found), raised
        assert statistics.tallies is not None
        tallies, eta = statistics.tallies, 1 / previous.degrees_of_freedom
        if self.tails == "shared":
            tallies, eta = tallies.sum(0, keepdims=True), jnp.full_like(eta, eta[0])
        step = safe_divide(tallies[:, 1], tallies[:, 2:].max(1))
        eta = (eta + step).clip(eta / _TRUST, eta * _TRUST).clip(1 / _MOST_DOF, 1 / _LEAST_DOF)
        return replace(self.adopt(found), degrees_of_freedom=1 / eta), raised

    def gauge(self, model: Any) -> Any:
        gauge = super().gauge(model)
        return replace(gauge, degrees_of_freedom=1 / (gauge.weights * model.degrees_of_freedom**2))
