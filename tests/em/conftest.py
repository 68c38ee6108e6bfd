import pytest

from gaussjax.em import brisk
from gaussjax.em.kernels import centred, fused, lanes, paired, pruned, quadratic


@pytest.fixture
def ran(monkeypatch, cpu):
    """The names of the kernels that are called, in order."""
    names = []

    def watch(module, function, name):
        real = getattr(module, function)
        monkeypatch.setattr(module, function, lambda *a: names.append(name) or real(*a))

    for kernel in (centred, fused, lanes, paired, pruned, quadratic):
        watch(kernel, "expect", kernel.__name__.split(".")[-1])
    watch(brisk, "_conclude", "lanes, briskly")
    return names
