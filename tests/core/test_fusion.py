import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jax import lax

from gaussjax.core.fusion import as_one_kernel, largest_in_registers, stored


def test_the_compiler_keeps_the_branch_that_stores_a_value(cpu):
    square = jax.jit(lambda a, counter: stored(counter >= 0, lambda: 3 * a + 1) ** 2)
    program = square.lower(np.ones(9), 0).compile()
    assert " conditional(" in program.as_text()
    np.testing.assert_array_equal(program(np.ones(9), 0), 16)


def test_one_kernel_takes_arguments_that_are_constant_or_unused(cpu):
    def loop(x, table, _):
        return lax.fori_loop(0, 5, lambda i, total: total + x * table[i], jnp.zeros_like(x)), table

    table = np.arange(5000, dtype=np.float32)
    job = jax.jit(lambda x, spare: as_one_kernel(loop, x, table, spare)[0], keep_unused=True)
    program = job.lower(table, table).compile()
    assert 'inlineable="false"' in program.as_text()
    np.testing.assert_array_equal(program(table, table + 1), 10 * table)


@pytest.mark.parametrize("width", [32, 64])
@given(data=st.data())
def test_the_largest_by_bits_is_numpys(width, data):
    elements = st.floats(width=width, allow_nan=False, allow_subnormal=False)
    shapes = st.sampled_from([(1,), (2,), (7,), (3, 33)])
    values = data.draw(arrays(f"float{width}", shapes, elements=elements))
    with jax.enable_x64():
        found = jax.jit(largest_in_registers)(values)
    np.testing.assert_array_equal(found, values.max(-1), strict=True)
