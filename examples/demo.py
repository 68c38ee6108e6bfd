"""`make demo`: one large mixture of image patches, then a thousand small ones in one call."""

import time
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_iris, load_sample_images
from sklearn.feature_extraction.image import extract_patches_2d

import gaussjax as gj

N_COMPONENTS, N_RESAMPLES = 12, 1000


def patches(columns, n_each):
    """8×8 grey patches from these columns of both photographs."""
    rng = np.random.default_rng(0)
    # Noise the size of one grey level undoes the rounding, so that flat sky has a density.
    greys = [image[:, columns].mean(2) for image in load_sample_images().images]
    greys = [(grey + rng.random(grey.shape)) / 256 for grey in greys]
    cut = [extract_patches_2d(grey, (8, 8), max_patches=n_each, random_state=0) for grey in greys]
    return np.concatenate(cut).reshape(-1, 64).astype(np.float32)


def timed(function, *arguments):
    """The result, and the time that it took, compilation included."""
    start = time.perf_counter()
    result = jax.block_until_ready(function(*arguments))
    return result, f"{time.perf_counter() - start:.1f} s"


def draw(mixture, key, petal_lengths, path):
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    order = np.argsort(mixture.components.entropy())
    tiles = np.array([mixture.component(k).sample(key, 8).reshape(8, 8, 8) for k in order])
    tiles = 0.5 + tiles - tiles.mean((2, 3), keepdims=True)
    tiles = np.pad(tiles, [(0, 0), (0, 0), (0, 1), (0, 1)], constant_values=1)
    left.imshow(
        np.block([list(row) for row in tiles.swapaxes(0, 1)]), cmap="gray", vmin=0.2, vmax=0.8
    )
    left.set(
        title="Patches drawn from each component",
        xlabel="component, by entropy",
        xticks=[],
        yticks=[],
    )
    for lengths in np.sort(petal_lengths).T:
        right.hist(lengths, np.linspace(1, 6.5, 140), alpha=0.8)
    right.set(
        title=f"{N_RESAMPLES:,} bootstrap fits of iris",
        xlabel="a component's mean petal length, cm",
    )
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=90)


def main():
    key, device = jax.random.key(0), jax.devices()[0]
    print(f"Device: {device.platform} ({device.device_kind})")

    # Held-out patches come from another part of each photograph, and share no pixel.
    train, held_out = patches(np.s_[:512], 100_000), patches(np.s_[512:], 10_000)
    fit, took = timed(gj.fit, key, train, N_COMPONENTS)
    status = gj.Status(int(fit.status)).name
    print(f"{len(train):,} patches, K = {N_COMPONENTS}, {fit.n_iter} steps ({status}): {took}")
    scores = [model.log_prob(held_out).mean() for model in (fit.mixture, gj.mle(train))]
    print(
        "Held-out log-likelihood: {:.1f} nats a patch, against {:.1f} for one Gaussian".format(
            *scores
        )
    )

    iris = load_iris().data
    resamples = iris[np.random.default_rng(0).integers(150, size=(N_RESAMPLES, 150))]
    start = gj.fit(key, iris, 3).mixture
    fits, took = timed(jax.vmap(lambda x: gj.fit(key, x, 3, init=start)), resamples)
    print(f"{N_RESAMPLES:,} bootstrap fits of iris, {fits.converged.sum()} converged: {took}")

    draw(fit.mixture, key, fits.mixture.means[fits.converged, :, 2], Path("out/demo.png"))
    print("Wrote out/demo.png")


if __name__ == "__main__":
    main()
