import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import gaussjax as gj
from tests.helpers import CENTRES, KEY, blobs, close, from_labels, parameters

X, GROUPS = blobs()


def test_the_statistics_move_by_the_rate(x64):
    m = from_labels(X, np.roll(GROUPS, 1))
    state = gj.online_init(m)
    close(gj.online_step(state, X, 1.0).mixture, gj.em_step(m, X)[0])
    close(gj.online_step(state, X, 0.0).mixture, m)
    sums = lambda w, means, covariances: (
        w,
        w[:, None] * means,
        w[:, None, None] * (covariances + means[:, None] * means[..., None]),
    )
    old, new = (sums(*parameters(a)) for a in (m, gj.em_step(m, X)[0]))
    expected = jax.tree.map(lambda a, b: 0.7 * a + 0.3 * b, old, new)
    close(sums(*parameters(gj.online_step(state, X, 0.3).mixture)), expected)


@pytest.mark.parametrize("covariance", ["full", "diag"])
def test_10_000_steps_with_a_dead_feature_a_bad_batch_and_an_emptied_component(covariance):
    means = np.c_[[*CENTRES[:2], [500, 500]], np.zeros(3)]
    spreads = [np.eye(3) if covariance == "full" else np.ones(3)] * 3
    state = gj.online_init(gj.Mixture.from_covariances(np.ones(3) / 3, means, spreads, covariance))
    rows = jnp.c_[X, np.full(len(X), 0.7)]

    def step(state, number):
        batch = jax.random.choice(jax.random.fold_in(KEY, number), rows, (32,))
        state = gj.online_step(state, jnp.where(number == 99, jnp.inf, batch), 0.02)
        return state, state.mixture.is_valid()

    state, valid = jax.lax.scan(step, state, jnp.arange(10_000))
    assert valid.all()
    found = state.mixture.means[:, :2]
    close(found[np.argsort(found[:, 0])], CENTRES[[0, 2, 1]], 0.03)


def test_a_mixture_trains_as_a_field_of_an_equinox_or_an_nnx_module(broadcasting):
    start, optimizer = from_labels(X + 0.5, GROUPS), optax.adam(0.05)
    best = gj.run_em(start, X).log_likelihood / len(X)

    class Equinox(eqx.Module):
        raw: gj.Unconstrained

    class Flax(nnx.Module):
        def __init__(self):
            self.raw = nnx.data(jax.tree.map(nnx.Param, gj.unconstrain(start)))

    @jax.jit
    def step(model, state):
        loss, slopes = jax.value_and_grad(lambda m: -gj.constrain(m.raw).log_prob(X).mean())(model)
        updates, state = optimizer.update(slopes, state)
        return eqx.apply_updates(model, updates), state, loss

    @nnx.jit
    def flax_step(model, trainer):
        loss = lambda model: -gj.constrain(nnx.as_pure(model.raw)).log_prob(X).mean()
        value, slopes = nnx.value_and_grad(loss)(model)
        trainer.update(model, slopes)
        return value

    model, other = Equinox(gj.unconstrain(start)), Flax()
    state, trainer = optimizer.init(model), nnx.Optimizer(other, optimizer, wrt=nnx.Param)
    for _ in range(100):
        (model, state, loss), flax_loss = step(model, state), flax_step(other, trainer)
    close([loss, flax_loss], [-best, -best], 1e-4)
