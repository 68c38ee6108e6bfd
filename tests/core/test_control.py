import multiprocessing
import threading
import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gaussjax as gj
from gaussjax.core import control, machine, threads
from tests.helpers import KEY


class TestBothDrivers(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_loops_and_branches_count_the_collatz_steps(self):
        def steps(n):
            following = lambda n: control.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1)
            step = lambda state: (following(state[0]), state[1] + 1)
            return control.while_loop(lambda state: state[0] > 1, step, (n, 0))[1]

        total = lambda n: control.fori_loop(3, lambda i, sum_: sum_ + steps(n + i), 0)
        assert self.variant(total)(np.int32(26)) == 10 + 111 + 18


def test_a_plain_call_never_runs_the_branch_that_is_not_taken():
    assert control.is_plain()
    assert control.when(False, pytest.fail, 3) == 3
    assert not jax.jit(control.is_plain)()
    assert not jax.vmap(lambda _: control.is_plain())(jnp.zeros(1))[0]


def test_under_vmap_a_branch_that_no_member_needs_is_skipped():
    ran = []

    def one(flag):
        return control.when(flag, lambda: (jax.debug.callback(lambda: ran.append(1)), 1)[1], 0)

    assert jax.vmap(one)(jnp.array([False, False])).tolist() == [0, 0]
    assert ran == []
    assert jax.vmap(one)(jnp.array([False, True])).tolist() == [1, 1]
    assert ran == [1]


def test_work_is_shared_among_all_the_cores_and_comes_back_in_order(monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 3)
    all_three = threading.Barrier(3, timeout=30)

    def work(item):
        all_three.wait()
        return item, jax.enable_x64.value

    with jax.enable_x64():
        assert list(threads.map_in_order(work, range(12))) == [(i, True) for i in range(12)]


@pytest.mark.parametrize("has_queues", [True, False])
def test_compiled_work_comes_back_in_order_and_reads_only_a_little_ahead(
    cpu, monkeypatch, has_queues
):
    monkeypatch.setattr(machine, "cores", lambda: 2)
    monkeypatch.setattr(jax.config, "read", lambda name: has_queues)
    read, double = [], jax.jit(lambda a: 2 * a)
    items = (read.append(i) or np.float32(i) for i in range(30))
    for i, found in enumerate(threads.queue_in_order(double, items)):
        assert found == 2 * i
        assert len(read) <= i + 5
    assert len(read) == 30


def test_a_containers_limit_counts_as_the_memory(cpu, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_CONTAINER_LIMITS", [limit := tmp_path / "memory.max"])
    limit.write_text("max\n")
    assert machine.memory_bytes() > 5e8
    limit.write_text("500000000\n")
    assert machine.memory_bytes() == 5e8
    with pytest.raises(ValueError, match="LowRank"):
        gj.fit(KEY, np.zeros((9, 3000), np.float32), 4)


def _fit_and_report(pipe):
    try:
        gj.fit(KEY, np.arange(9.0), 2)
    except RuntimeError as error:
        pipe.send(str(error))


def test_a_forked_child_is_told_to_spawn():
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=_fit_and_report, args=(theirs,))
    with warnings.catch_warnings(action="ignore"):
        child.start()
    try:
        assert ours.poll(30)
        assert "spawn" in ours.recv()
    finally:
        child.kill()
