import numpy as np
import pytest

from gaussjax.data import blocks
from gaussjax.data.rows import Rows
from gaussjax.search import sample
from gaussjax.search.chance import Chance


@pytest.mark.parametrize("n", [3000, 200_000])
def test_stray_rows_keep_their_share_and_lend_no_plain_row_their_weight(n):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        x = np.where(np.arange(n)[:, None] % 50, 1, 30) * rng.standard_normal((n, 8), np.float32)
        with np.errstate(over="ignore"):
            drawn = sample.draw(
                Chance(np.uint32(seed)), blocks.cut(Rows(x.astype("f4")), 1e4), 2048
            )
        shares = drawn.weights / n
        assert abs(shares.sum() - 1) < 1e-4
        assert shares.max() < 0.01
        assert abs(shares @ (abs(drawn.x).max(1) > 8) - 0.02) < 0.006
