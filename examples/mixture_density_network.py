"""A network in Equinox that predicts a mixture, for a relation that has two branches."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import gaussjax as gj

K = 2


def predict(network, x):
    return gj.Mixture.from_unconstrained(network(x), K, 1)


def train(key, x, y, steps=1500):
    network = eqx.nn.MLP(1, gj.n_unconstrained(K, 1), 32, 2, jnp.tanh, key=key)
    weights, rest = eqx.partition(network, eqx.is_array)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.01, steps))

    def loss(weights):
        network = eqx.combine(weights, rest)
        return -jax.vmap(lambda x, y: predict(network, x).log_prob(y))(x, y).mean()

    def step(carry, _):
        updates, state = optimizer.update(jax.grad(loss)(carry[0]), carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    (weights, _), _ = jax.lax.scan(step, (weights, optimizer.init(weights)), length=steps)
    return eqx.combine(weights, rest)


def main():
    """Learns y = ±(1 + x) + noise, and returns the mixture predicted at x = 0.5."""
    keys = jax.random.split(jax.random.key(0), 4)
    x = jax.random.uniform(keys[0], (500, 1))
    y = jax.random.rademacher(keys[1], x.shape) * (1 + x) + 0.1 * jax.random.normal(
        keys[2], x.shape
    )
    return predict(train(keys[3], x, y), jnp.array([0.5]))


if __name__ == "__main__":
    print(main())
