import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gaussjax as gj
from tests.helpers import close, overlapping

pytestmark = pytest.mark.usefixtures("x64")
X = overlapping(n=30, d=4)[0]


@given(st.lists(st.booleans(), min_size=30, max_size=30))
def test_statistics_merge_exactly(mask):
    left, right = (gj.Statistics.from_data(X + 1e6, np.array(mask) == side) for side in (0, 1))
    both = left.merge(right)
    close((both.count, both.mean, both.scatter), (30, X.mean(0) + 1e6, 29 * np.cov(X.T)))


def test_no_rows_merge_as_nothing():
    none, some = gj.Statistics.from_data(X[:0]), gj.Statistics.from_data(X)
    close(none.merge(some), some)
    close(some.merge(none), some)


def test_scaling_is_weighing():
    close(gj.Statistics.from_data(X).scaled(0.9), gj.Statistics.from_data(X, np.full(30, 0.9)))
