"""Components that have emptied or shrunk onto a few rows (M9): to find, score and restart them."""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from gaussjax.core.pytree import choose, take
from gaussjax.fitting import loop
from gaussjax.fitting.maximisation import Spec
from gaussjax.fitting.problem import Problem
from gaussjax.fitting.result import Status
from gaussjax.gaussian import Gaussian
from gaussjax.mixture import Mixture
from gaussjax.storage import Storage

RESTARTS = 3

_THIN = 50.0**2  # A deviation 50 times under the local spread.

_HANDFUL = 5.5  # Rows.

# In nats: about what a spare component gains by shrinking. A far outlier's gains much more.
_TOLL = 30


class Candidate(NamedTuple):
    mixture: Mixture
    score: Float[Array, ""]
    suspect: Bool[Array, " k"]


def _holds(mixture: Mixture, scale: Storage) -> Bool[Array, "k k"]:
    """Whether component i, given these covariances, has the mean of another, j, inside it."""
    distances = (scale.whitener()(mixture.means.T[None] - mixture.means[..., None]) ** 2).sum(1)
    inside = distances < (mixture.n_features**0.5 + 3) ** 2
    return inside & ~jnp.eye(mixture.n_components, dtype=bool)


def _hosted(holds: Bool[Array, "k k"], hosts: Bool[Array, " k"]) -> Bool[Array, " k"]:
    """Which components one of the hosts holds."""
    return (holds & hosts[:, None]).any(0)


def _widened(mixture: Mixture, spec: Spec, share: Float[Array, " k"] | float) -> Storage:
    """The covariances, each with this share of the data's typical variance added."""
    assert spec.floor is not None
    shares = jnp.full_like(mixture.weights, share)
    return mixture.components.scale.widen(shares[:, None] * spec.floor.spread[None] ** 2)


def judge(
    mixture: Mixture, objective: Array, weight: Array, n_rows: Array, spec: Spec
) -> Candidate:
    """Scores a fit so that shrinking onto a few rows earns nothing (M9).

    A component is suspect if it has too few rows for its covariance, or rests on the floor close to
    another. Its rows are then scored as if it had the data's typical spread. A far outlier is still
    better off with a component of its own, and a clump inside a cluster is not.
    """
    assert spec.floor is not None
    scale, used = mixture.components.scale, mixture.weights > 0
    fewest = 0 if spec.informed else spec.structure.fewest_rows(mixture.n_features)
    rows, floored = mixture.weights * n_rows, spec.floor.touches(scale, spec.structure)

    # Among many rows, a handful will line up by chance, far more thinly than any real cluster.
    thinness = (scale.precisions * spec.floor.spread[None] ** 2).sum(-1)
    thin = thinness > jnp.maximum(_THIN, 10 * jnp.where(used, thinness, jnp.inf).min())
    too_few = rows < fewest - 0.01
    suspect = too_few | (thin & (rows < 4 * fewest))
    suspect |= floored & _hosted(_holds(mixture, _widened(mixture, spec, 1 / 4)), used)
    suspect = suspect if spec.active is None else suspect & spec.active

    # A cluster that stands apart may well be constant in some column. It is only not infinitely so.
    widening = jnp.where(suspect, 1, jnp.where(floored, 1 / _THIN, 0)).astype(rows.dtype)
    unearned = (_widened(mixture, spec, widening).log_det - scale.log_det) / 2
    score = objective - weight * (mixture.weights * unearned).sum(where=widening > 0)
    # Where every fit has a suspect, the smallest would cost least. So one that is floored for want
    # of rows pays a toll, if it lies anywhere near another or spans the gap between two.
    close = _holds(mixture, _widened(mixture, spec, 1))
    splinter = used & floored & too_few & _hosted(close | close.T, used)
    fines = jnp.where(suspect, mixture.n_features, 0) + jnp.where(splinter, _TOLL, 0)
    score -= fines.sum().astype(score.dtype) * weight / n_rows
    return Candidate(mixture, jnp.where(jnp.isnan(score), -jnp.inf, score), suspect)


def _lost(mixture: Mixture, problem: Problem) -> Bool[Array, " k"]:
    """Which components are empty, or rest on the floor inside a sound one."""
    spec, weights, scale = problem.spec, mixture.weights, mixture.components.scale
    assert spec.floor is not None
    rows, used = weights * problem.census.n_rows, weights > 0
    failing, empty = spec.floor.touches(scale, spec.structure) & used, False
    if not spec.anchored:  # What a prior or a frozen value holds in place may well have no rows.
        failing |= rows < 0.01
        empty = weights < jnp.finfo(weights.dtype).eps ** 2
    # A handful of rows must stand further off, as their going has left their host thinner.
    wide = _widened(mixture, spec, 1 / 4)
    inside = jnp.where(rows[None] < _HANDFUL, _holds(mixture, wide), _holds(mixture, scale))
    found = empty | (failing & _hosted(inside, used & ~failing))
    return found if spec.active is None else found & spec.active


def _restart(
    mixture: Mixture, which: Bool[Array, " k"], hosts: Bool[Array, " k"], skip: Array | int = 0
) -> Mixture:
    """Makes these components twins of the heaviest hosts, after the first `skip` of those."""
    turn, n_hosts = jnp.cumsum(which) - 1, jnp.maximum(hosts.sum(), 1)
    by_weight = jnp.argsort(jnp.where(hosts, -mixture.weights, 0))
    twins = take(mixture, by_weight[(turn + skip) % n_hosts])
    scale = twins.components.scale
    # Half a deviation apart, and further for a host's second twin, so that EM can tell them apart.
    apart = (1 + turn // n_hosts).astype(mixture.weights.dtype) / (2 * scale.n_normals**0.5)
    normals = jnp.broadcast_to(apart[:, None, None], (len(apart), scale.n_normals, 1))
    moved = Gaussian(twins.means + scale.colour(normals)[..., 0], scale)
    start = choose(which, replace(twins, components=moved), mixture)
    return replace(start, weights=start.weights / start.weights.sum())


def release(found: Candidate, spec: Spec, movable: bool) -> Mixture:
    """Readies a sample's winner for all the rows, among which its suspects have more to grow into.

    A suspect is widened by the typical spread. If it has collapsed close to a sound component, it
    would only collapse again, and so is restarted.
    """
    assert spec.floor is not None
    mixture, _, suspect = found
    scale, sound = mixture.components.scale, (mixture.weights > 0) & ~suspect
    wide = _widened(mixture, spec, 1)
    widened = replace(mixture, components=Gaussian(mixture.means, choose(suspect, wide, scale)))
    if not movable:
        return widened
    doomed = (
        suspect & spec.floor.touches(scale, spec.structure) & _hosted(_holds(mixture, wide), sound)
    )
    return _restart(widened, doomed, sound)


def revive(state: loop.State, problem: Problem, stopping: loop.Stopping) -> loop.State:
    """Sets a finished loop going again with its lost components restarted, or else reports them."""
    mixture = state.best
    which = _lost(mixture, problem)
    failed = ~state.running & (state.status <= int(Status.MAX_ITER)) & which.any()
    reported = replace(state, status=jnp.where(failed, int(Status.COLLAPSED), state.status))
    if problem.spec.anchored:
        return reported

    def restarted() -> loop.State:
        start = _restart(mixture, which, (mixture.weights > 0) & ~which, RESTARTS - state.restarts)
        kept = {"n_passes": state.n_passes, "history": state.history}
        return replace(loop.begin(start, stopping), **kept, restarts=state.restarts - 1)

    again = failed & (state.restarts > 0) & (state.n_passes < stopping.max_iter)
    return lax.cond(again, restarted, lambda: reported)
