"""Textbook EM, from its two halves to the whole run."""

from dataclasses import replace
from typing import Any, NamedTuple, Self, Unpack

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from gaussjax.core import inputs
from gaussjax.core.batching import in_blocks
from gaussjax.core.devices import compiled
from gaussjax.core.pytree import cast, choose, pytree, static
from gaussjax.expectation import expect, expected_log_density
from gaussjax.fitting import implicit, loop
from gaussjax.fitting.maximisation import Spec, maximise
from gaussjax.fitting.options import ROW_OPTIONS, Options, pack_spec
from gaussjax.fitting.problem import Problem, pose
from gaussjax.fitting.result import Fit, Status
from gaussjax.mixture import Mixture
from gaussjax.statistics import Statistics
from gaussjax.structures import LowRank, Structure


@pytree
class MixtureStatistics(Statistics):
    """What `e_step` finds: `Statistics` with a leading axis of K.

    Attributes:
        log_likelihood: Of the mixture that was passed over the rows.
        structure: The one that these statistics were gathered for.
    """

    log_likelihood: Float[Array, ""] | float = 0.0
    structure: Structure | None = static(default=None)

    def merge(self, other: "MixtureStatistics") -> Self:  # pyright: ignore[reportIncompatibleVariableOverride]
        """Those of both sets of rows together, under the same mixture."""
        total = self.log_likelihood + other.log_likelihood
        return replace(Statistics.merge(self, other), log_likelihood=total)


class StepInfo(NamedTuple):
    """About one `em_step`.

    Attributes:
        log_likelihood: Of the mixture that went in, summed over rows.
        statistics: From the E-step.
        status: `Status.MAX_ITER` if the step was taken. Otherwise the mixture is unchanged.
    """

    log_likelihood: Float[Array, ""]
    statistics: MixtureStatistics
    status: Int[Array, ""]


def e_step(mixture: Mixture, x: Any, **options: Unpack[Options]) -> MixtureStatistics:
    """Each component's count, mean and scatter, with the rows weighed by responsibility (M3).

    Inside `jit`, rows that `run_em` would refuse give NaN.
    """
    problem, start = pose(x, mixture, options, whole=False)
    return _e_step(start, problem)


def m_step(
    statistics: Statistics, previous: Mixture | None = None, **options: Unpack[Options]
) -> Mixture:
    """The mixture that maximises Q for these statistics (M5).

    `previous` supplies frozen values and empty components, and starts any inner iteration.
    """
    if extra := sorted(set(options) & set(ROW_OPTIONS)):
        raise TypeError(f"m_step takes no {extra[0]}=. What concerns the rows goes to e_step.")
    inputs.require_shape(statistics.mean, "The mean of these statistics", ("K", "D"))
    gathered_for = getattr(statistics, "structure", None) or (
        "full" if statistics.dense else "diag"
    )
    options["covariance"] = options.get("covariance") or gathered_for
    (k, d), dtype = statistics.mean.shape, statistics.mean.dtype
    previous = cast(previous, dtype)
    spec = pack_spec(k, d, dtype, previous, options)
    low_rank = isinstance(spec.structure, LowRank)
    if not statistics.dense and (spec.structure.dense or (low_rank and statistics.sketch is None)):
        raise ValueError("These statistics lack the whole scatter. Pass covariance= to e_step too.")
    s = statistics
    return _maximise(Statistics(s.count, s.mean, s.scatter, s.sketch, s.probe), spec, previous)


@jax.jit
def expected_log_joint(mixture: Mixture, statistics: Statistics) -> Float[Array, ""]:
    """Q(θ | θᵗ) = Σₙ Σ_k r_nk ln p(xₙ, z = k | θ), from the statistics of θᵗ (M4)."""
    inputs.require_shape(statistics.mean, "The mean of these statistics", mixture.means.shape)
    return expected_log_density(cast(mixture, statistics.mean.dtype), statistics)


def em_step(mixture: Mixture, x: Any, **options: Unpack[Options]) -> tuple[Mixture, StepInfo]:
    """One E-step and one M-step. It never lowers the likelihood (M6)."""
    problem, start = pose(x, mixture, options)
    return _em_step(start, problem)


def run_em(
    mixture: Mixture,
    x: Any,
    max_iter: Any = 100,
    tol: Any = 0.0,
    *,
    accelerate: bool = False,
    criterion: str = "distance",
    derivative: str = "implicit",
    on_unconverged: str = "nan",
    **options: Unpack[Options],
) -> Fit:
    """Textbook EM from this start, with no floor and no search.

    Args:
        mixture: The start.
        x: The rows, (N, D).
        max_iter: The most steps to take.
        tol: Stop when the limit is estimated to be this many standard deviations away. Zero takes
            exactly `max_iter` steps, and None uses the default of `fit`.
        accelerate: Whether to jump ahead of EM. The likelihood still never falls.
        criterion: "likelihood" makes `tol` a bound on one step's gain for each row instead.
        derivative: "implicit" differentiates the limit. "unrolled" differentiates the steps
            taken, and so reaches the start too; `max_iter` must then be static.
        on_unconverged: The implicit derivative of a fit that missed its limit, "nan" or "zero".
        **options: See `Options`.
    """
    if derivative not in ("implicit", "unrolled"):
        raise ValueError(f'derivative={derivative!r} is unknown. Use "implicit" or "unrolled".')
    implicit.fallback(on_unconverged)
    problem, start = pose(x, mixture, options)
    stopping = loop.Stopping.of(max_iter, tol, problem.rows.x.dtype, accelerate, criterion)
    n_steps = inputs.count(max_iter, "max_iter", 0) if derivative == "unrolled" else None
    return _run_em(start, problem, stopping, n_steps, on_unconverged)


_maximise = jax.jit(maximise)


@compiled()
def _e_step(mixture: Mixture, problem: Problem) -> MixtureStatistics:
    structure = problem.spec.structure
    found = expect(mixture, problem.rows, structure)
    faults = problem.faults(mixture.n_components)
    del faults[Status.TOO_FEW_ROWS], faults[Status.EMPTY_COLUMN]
    spoilt = jnp.stack([flag.any() for flag in faults.values()]).any()
    seen, log_likelihood = jax.tree.map(lambda a: jnp.where(spoilt, jnp.nan, a), found)
    return MixtureStatistics(**vars(seen), log_likelihood=log_likelihood, structure=structure)


@compiled()
def _em_step(mixture: Mixture, problem: Problem) -> tuple[Mixture, StepInfo]:
    structure = problem.spec.structure
    seen, log_likelihood = expect(mixture, problem.rows, structure)
    updated = maximise(seen, problem.spec, mixture)
    status = problem.fault(mixture.n_components)
    status = jnp.where(
        (status < 0) & ~jnp.isfinite(log_likelihood), int(Status.INVALID_START), status
    )
    log_likelihood = jnp.where(status < 0, log_likelihood, jnp.nan)
    status = jnp.where((status < 0) & ~updated.is_valid(), int(Status.COLLAPSED), status)
    kept = replace(mixture, structure=structure)
    if not _same_layout(kept, updated):
        unit = structure.unit(mixture.n_components, mixture.n_features, mixture.means.dtype)
        kept = replace(kept, components=replace(kept.components, scale=unit))
    statistics = MixtureStatistics(**vars(seen), log_likelihood=log_likelihood, structure=structure)
    info = StepInfo(log_likelihood, statistics, jnp.where(status < 0, int(Status.MAX_ITER), status))
    return choose(status < 0, updated, kept), info


def _same_layout(a: Any, b: Any) -> bool:
    layout = lambda tree: (jax.tree.structure(tree), [x.shape for x in jax.tree.leaves(tree)])
    return layout(a) == layout(b)


def begin_from(start: Mixture, problem: Problem, stopping: loop.Stopping) -> loop.State:
    """The loop's first state. A start in another storage takes its first step outside the loop."""
    spec: Spec = problem.spec
    fault = problem.fault(start.n_components)
    wanted = jax.eval_shape(
        lambda: spec.structure.unit(start.n_components, start.n_features, start.means.dtype)
    )
    if _same_layout(start.components.scale, wanted):
        return loop.begin(replace(start, structure=spec.structure), stopping, fault)
    start, info = _em_step(start, problem)
    state = loop.begin(
        start, stopping, jnp.where(info.status == int(Status.MAX_ITER), fault, info.status)
    )
    history = state.history + lax.stop_gradient(info.log_likelihood)
    return replace(state, n_passes=state.n_passes + 1, history=history)


@compiled(3, 4)
def _run_em(
    start: Mixture,
    problem: Problem,
    stopping: loop.Stopping,
    n_steps: int | None,
    on_unconverged: str,
) -> Fit:
    if n_steps is not None:
        state = begin_from(start, problem, stopping)
        return implicit.report(
            loop.unroll(state, problem.rows, problem.spec, stopping, n_steps), problem
        )

    def converge(start: Mixture, problem: Problem, stopping: loop.Stopping) -> loop.State:
        return loop.run(begin_from(start, problem, stopping), problem.rows, problem.spec, stopping)

    converge = in_blocks(converge, problem.floats(start.n_components))
    state = converge(*lax.stop_gradient((start, problem, stopping)))
    return implicit.conclude(state, problem, on_unconverged)
