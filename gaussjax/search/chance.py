"""Random numbers for the search, the same in NumPy and in JAX.

Each is a hash of the key and of its own number, so a plain call draws them with nothing compiled,
and makes the choices that it would make under `jit`.
"""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray, UInt32

from gaussjax.core import control
from gaussjax.core.arrays import Array, namespace


def _scramble(bits: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """A bijection in which every bit of the result depends on every bit given (MurmurHash3's)."""
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> np.uint32(shift))) * np.uint32(multiplier)
    return bits ^ (bits >> np.uint32(16))


class Chance(NamedTuple):
    """A stream of random numbers."""

    seed: UInt32[Array, ""]

    @staticmethod
    def of(key: PRNGKeyArray) -> "Chance":
        words = jax.random.key_data(key)
        words = np.asarray(words) if control.is_plain() else words
        chance = Chance(words[0])
        for index in range(1, len(words)):
            chance = chance.fork(words[index])
        return chance

    def fork(self, number: Any) -> "Chance":
        """Another stream, independent of this one and of those with other numbers."""
        return Chance(self._bits(namespace(self.seed, number).asarray(number)))

    def _bits(self, numbers: Array) -> UInt32[Array, "..."]:
        return _scramble(_scramble(numbers.astype(np.uint32) + np.uint32(0x9E3779B9)) ^ self.seed)

    def at(self, numbers: Array, dtype: Any) -> Float[Array, "..."]:
        """Those with these numbers, uniform strictly between 0 and 1."""
        return ((self._bits(numbers) >> np.uint32(9)).astype(dtype) + 0.5) / 2**23

    def uniform(self, shape: tuple[int, ...], dtype: Any) -> Float[Array, "..."]:
        numbers = namespace(self.seed).arange(math.prod(shape), dtype=np.uint32)
        return self.at(numbers, dtype).reshape(shape)
