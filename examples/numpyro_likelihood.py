"""A NumPyro model whose likelihood is a gaussjax mixture, with missing values integrated out."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import gaussjax as gj

MEANS = np.array([[0.0, 0.0], [3.0, 3.0]])


def mixture(share):
    return gj.Mixture.from_variances(jnp.stack([share, 1 - share]), MEANS, np.ones(2))


def model(x):
    share = numpyro.sample("share", dist.Beta(1.0, 1.0))
    numpyro.factor("x", mixture(share).log_prob(x, missing=True).sum())


def main():
    """Returns posterior samples of a share that is truly 0.3."""
    x = mixture(0.3).sample(jax.random.key(0), 400).at[::4, 0].set(jnp.nan)
    sampler = MCMC(NUTS(model), num_warmup=200, num_samples=400, progress_bar=False)
    sampler.run(jax.random.key(1), x)
    return sampler.get_samples()["share"]


if __name__ == "__main__":
    share = main()
    print(f"share = {share.mean():.3f} ± {share.std():.3f}")
