"""Textbook EM, from its two halves to the whole run."""

from dataclasses import replace
from typing import Any, NamedTuple, Self, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from gaussjax.core import control
from gaussjax.core.arrays import Array, namespace
from gaussjax.core.naming import named, nameless
from gaussjax.core.progress import counting
from gaussjax.core.pytree import cast, pytree, static
from gaussjax.core.status import RUNNING, Status
from gaussjax.covariance.structures import LowRank, Structure
from gaussjax.data import columns, inputs
from gaussjax.data.members import few_at_a_time
from gaussjax.data.statistics import Statistics
from gaussjax.distributions.mixture import Mixture
from gaussjax.em import expectation, run
from gaussjax.em.families.base import Family, Setup
from gaussjax.em.objective import expected_log_density
from gaussjax.em.options import ROW_OPTIONS, Options, read_request
from gaussjax.em.problem import Call, Problem, expected_names, read
from gaussjax.iterate import fixed_point
from gaussjax.iterate.result import Fit
from gaussjax.iterate.stopping import Stopping


@pytree
class MixtureStatistics(Statistics):
    """What `e_step` finds: `Statistics` with a leading axis of K.

    Attributes:
        log_likelihood: Of the mixture that was passed over the rows.
        structure: The one that these statistics were gathered for.
    """

    log_likelihood: Float[Array, ""] | float = 0.0
    structure: Structure | None = static(default=None)

    def merge(self, other: Statistics) -> Self:
        """Those of both sets of rows together, under the same mixture."""
        inputs.require_kind(other, "other", MixtureStatistics)
        assert isinstance(other, MixtureStatistics)
        total = self.log_likelihood + other.log_likelihood
        return replace(self, **vars(Statistics.merge(self, other)) | {"log_likelihood": total})


class StepInfo(NamedTuple):
    """About one `em_step`.

    Attributes:
        log_likelihood: Of the mixture that went in, summed over rows.
        statistics: From the E-step.
        status: `Status.STEPPED` if the step was taken. Otherwise the mixture is unchanged.
    """

    log_likelihood: Float[Array, ""]
    statistics: MixtureStatistics
    status: Int[Array, ""]


def _read(x: Any, mixture: Mixture, options: Options, whole: bool = True) -> Call:
    inputs.require_kind(mixture, "mixture", Mixture)
    return read(x, mixture, options, whole=whole)


def e_step(mixture: Mixture, x: Any, **options: Unpack[Options]) -> MixtureStatistics:
    """Each component's count, mean and scatter, with the rows weighed by responsibility.

    Inside `jit`, rows that `run_em` would refuse give NaN.
    """
    call = _read(x, mixture, options, whole=False)
    return call.deliver(_e_step(call.start, call.problem))


def m_step(
    statistics: Statistics, previous: Mixture | None = None, **options: Unpack[Options]
) -> Mixture:
    """The mixture that maximises Q for these statistics.

    `previous` supplies frozen values and empty components, and starts any inner iteration.
    """
    if extra := sorted(set(options) & set(ROW_OPTIONS)):
        raise TypeError(f"m_step takes no {extra[0]}=. What concerns the rows goes to e_step.")
    inputs.require_kind(statistics, "statistics", Statistics)
    inputs.require_shape(statistics.mean, "The mean of these statistics", ("K", "D"))
    if previous is not None:
        inputs.require_kind(previous, "previous", Mixture)
        inputs.require_shape(previous.means, "The means of previous", statistics.mean.shape)
    names = columns.agreed(statistics.columns, expected_names(previous, options))
    gathered_for = getattr(statistics, "structure", None) or (
        "full" if statistics.dense else "diag"
    )
    options["covariance"] = options.get("covariance") or gathered_for
    (k, d), dtype = statistics.mean.shape, statistics.mean.dtype
    previous = inputs.converted(named(previous, None), dtype)
    request = read_request(k, d, dtype, previous, options)
    low_rank = isinstance(request.structure, LowRank)
    if not statistics.dense and (
        request.structure.dense or (low_rank and statistics.sketch is None)
    ):
        raise ValueError("These statistics lack the whole scatter. Pass covariance= to e_step too.")
    if (statistics.tallies is None) != (type(request.family) is Family) or (
        statistics.tallies is not None and not (previous and previous.extras)
    ):
        raise ValueError(
            "These statistics are of another family. For a Student-t mixture or a background, "
            "pass the model that e_step had as previous."
        )
    s = statistics
    bare = Statistics(s.count, s.mean, s.scatter, s.sketch, s.probe, s.tallies)
    return named(control.delivered(run.m_step(bare, Setup(request), previous)), names)


def expected_log_joint(mixture: Mixture, statistics: Statistics) -> Float[Array, ""]:
    """Q(θ | θᵗ) = Σₙ Σ_k r_nk ln p(xₙ, z = k | θ), from the statistics of θᵗ."""
    inputs.require_kind(mixture, "mixture", Mixture)
    inputs.require_kind(statistics, "statistics", Statistics)
    mixture.require_gaussian("expected_log_joint")
    columns.agreed(mixture.columns, statistics.columns)
    inputs.require_shape(statistics.mean, "The mean of these statistics", mixture.means.shape)
    return _expected_log_density(cast(mixture, statistics.mean.dtype), statistics)


def em_step(mixture: Mixture, x: Any, **options: Unpack[Options]) -> tuple[Mixture, StepInfo]:
    """One E-step and one M-step. It never lowers the likelihood."""
    call = _read(x, mixture, options)
    return call.deliver(_em_step(call.start, call.problem))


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
    progress: bool = False,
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
        progress: Whether a plain call counts its steps on a progress bar.
        **options: See `Options`.
    """
    if derivative not in ("implicit", "unrolled"):
        raise ValueError(f'derivative={derivative!r} is unknown. Use "implicit" or "unrolled".')
    fixed_point.fallback(on_unconverged)
    problem, start, *_ = call = _read(x, mixture, options)
    stopping = Stopping.of(max_iter, tol, problem.rows.x.dtype, accelerate, criterion)
    n_steps = inputs.count(max_iter, "max_iter", 0) if derivative == "unrolled" else None
    return call.deliver(_run_em(start, problem, stopping, n_steps, on_unconverged, progress))


_expected_log_density = nameless()(expected_log_density)


@control.driven()
def _e_step(mixture: Mixture, problem: Problem) -> MixtureStatistics:
    found = run.step(mixture, problem.data, Setup(problem.request), maximising=False)[:2]
    if not control.is_plain():
        spoilt = problem.status(mixture.n_components, whole=False) != RUNNING
        found = jax.tree.map(lambda a: jnp.where(spoilt, jnp.nan, a), found)
    return _labelled(found[0], found[1], problem)


def _labelled(statistics: Statistics, log_likelihood: Array, problem: Problem) -> MixtureStatistics:
    structure = problem.request.structure
    return MixtureStatistics(**vars(statistics), log_likelihood=log_likelihood, structure=structure)


@control.driven()
def _em_step(mixture: Mixture, problem: Problem) -> tuple[Mixture, StepInfo]:
    mixture, statistics, log_likelihood, status = run.checked_step(
        mixture, problem.data, Setup(problem.request), problem.status(mixture.n_components)
    )
    status = namespace(status).where(status == RUNNING, np.int32(Status.STEPPED), status)
    return mixture, StepInfo(log_likelihood, _labelled(statistics, log_likelihood, problem), status)


@control.driven(3, 4, 5)
def _run_em(
    start: Mixture,
    problem: Problem,
    stopping: Stopping,
    n_steps: int | None,
    on_unconverged: str,
    progress: bool,
) -> Fit:
    k, setup = start.n_components, Setup(problem.request)
    if n_steps is not None and not control.is_plain():
        begun = run.begin(start, problem.data, setup, problem.status(k))
        return run.report(run.unroll(begun, problem.rows, setup, stopping, n_steps), problem)

    def converge(start: Mixture, problem: Problem, stopping: Stopping) -> run.Outcome:
        setup = Setup(problem.request)
        with counting(progress, "steps") as count:
            begun = run.begin(start, problem.data, setup, problem.status(k))
            return run.converge(begun, problem.data, setup, stopping, run.showing(count))

    converge = few_at_a_time(converge, problem.floats(k), expectation.is_large(problem.data))
    outcome = converge(*control.constant((start, problem, stopping)))
    return run.report(run.with_derivative(outcome, problem.data, setup, on_unconverged), problem)
