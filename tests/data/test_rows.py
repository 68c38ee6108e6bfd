import jax.numpy as jnp
import numpy as np
import pytest

from gaussjax.data.rows import Rows, fold_rows, map_rows
from tests.helpers import close


@pytest.mark.parametrize("chunk_size", [1, 7, 50, 1000, None])
def test_every_row_is_visited_once(chunk_size):
    rows = Rows(jnp.arange(100.0).reshape(50, 2), chunk_size=chunk_size)
    total = fold_rows(
        lambda c, first: (c.counted @ c.x, c.counted @ (first + jnp.arange(len(c)))), rows, 1
    )
    close(total, (np.asarray(rows.x).sum(0), 49 * 25))
    close(map_rows(lambda c: 2 * c.x, rows, 1), 2 * rows.x)
