import jax

from gaussjax.core.pytree import pytree


def test_sibling_classes_run_their_own_code():
    @pytree
    class Plus:
        value: jax.Array

        def sign(self):
            return self.value

    @pytree
    class Minus:
        value: jax.Array

        def sign(self):
            return -self.value

    sign = jax.jit(lambda node: node.sign())
    assert (sign(Plus(1.0)), sign(Minus(1.0))) == (1, -1)
