import contextlib

import pytest
import threadpoolctl

from gaussjax.core.threads import quiet_blas


def blas_threads():
    found = threadpoolctl.threadpool_info()
    return {each["num_threads"] for each in found if each["user_api"] == "blas"}


def test_blas_is_quiet_until_the_last_call_ends_even_by_an_error():
    import scipy.linalg  # noqa: F401

    with threadpoolctl.threadpool_limits(2, "blas"):
        if blas_threads() != {2}:
            pytest.skip("This BLAS has no threads to set.")
        with contextlib.suppress(KeyboardInterrupt), quiet_blas:
            with quiet_blas:
                assert blas_threads() == {1}
            assert blas_threads() == {1}
            raise KeyboardInterrupt
        assert blas_threads() == {2}
