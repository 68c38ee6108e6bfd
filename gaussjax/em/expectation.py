"""The E-step: chooses the fastest kernel that is accurate for this model, and has a derivative."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import optax
from jax import lax
from jaxtyping import Bool, Float

from gaussjax.core import control, machine
from gaussjax.core.arrays import Array, is_on_host
from gaussjax.core.batching import any_in_batch
from gaussjax.core.pytree import choose, sparse_jvp
from gaussjax.data import blocks, repeats
from gaussjax.data.rows import Rows
from gaussjax.data.statistics import Statistics
from gaussjax.distributions.log_joint import Terms, work_per_row
from gaussjax.em.kernels import centred, fused, lanes, paired, pruned, quadratic
from gaussjax.em.kernels.interface import Expectation, Frame, Kernel

Result = tuple[Statistics, Float[Array, ""]]

# From a distant start, sums about the old means cancel, and are taken again about the new. Each
# time gains all the digits of the precision, so this many are enough for any start.
_ATTEMPTS = 3


def must_repeat(found: Expectation, n_attempts: Any) -> Bool[Array, ""]:
    return ~found.accurate & (n_attempts < _ATTEMPTS)


def is_large(data: blocks.Data) -> bool:
    """Whether there are enough rows for the faster kernels."""
    return isinstance(data, blocks.Blocks) or (
        not data.is_small and len(data) > machine.FEWEST_ROWS_FOR_KERNELS
    )


def _repays(terms: Terms, frame: Frame, data: blocks.Data) -> bool:
    """Whether they repay their compilation. Blocks share theirs with every other number of rows."""
    if isinstance(data, Rows) and machine.is_cpu():
        work = len(data) * len(terms.means) * work_per_row(frame.dense, 0, data)
        return is_large(data) and work > machine.SMALL_WORK
    return is_large(data)


def is_on_cpu(data: blocks.Data) -> bool:
    """Whether the pass is for one CPU device, or for a program that is traced on a CPU."""
    return machine.is_cpu() and (not control.is_plain() or is_on_host(blocks.like(data).x))


def _on_cpu(terms: Terms, frame: Frame, data: blocks.Data, memory: Any = None) -> Kernel:
    """The kernel that is accurate for any model, if this is a CPU."""
    rows = blocks.like(data)
    if not (is_on_cpu(data) and _repays(terms, frame, data)):
        return centred
    if lanes.suits(terms, frame, rows) and not isinstance(memory, pruned.Memory):
        return lanes
    return pruned if pruned.suits(terms, frame, rows) else centred


def _elsewhere(terms: Terms, frame: Frame, data: blocks.Data) -> Kernel:
    """The same, for an accelerator."""
    rows = blocks.like(data)
    is_tiny = rows.is_small and rows.length is not None  # Not even worth tracing another kernel.
    if fused.suits(terms, frame, rows.complete) and not is_tiny:
        return fused
    sparse = paired.suits(terms, rows.complete) and _repays(terms, frame, data)
    return paired if sparse else centred


def takes_lanes(terms: Terms, frame: Frame, data: blocks.Data) -> bool:
    return _on_cpu(terms, frame, data) is lanes


def may_overlap(terms: Terms, frame: Frame, data: blocks.Data) -> bool:
    """Whether the quadratic kernel could be the fastest, to judge by the shapes."""
    suits = quadratic.suits(terms, frame, blocks.like(data).complete)
    return suits and _repays(terms, frame, data) and not takes_lanes(terms, frame, data)


@control.piece()
def is_promising(terms: Terms, frame: Frame) -> Bool[Array, ""]:
    """Whether to try the quadratic kernel on this model."""
    near = quadratic.is_promising(lax.stop_gradient(terms))

    def on_accelerator() -> Any:
        """It must store the features, and so does better with either kernel of its own."""
        if fused.suits(terms, frame, True):
            return False
        sparse = paired.suits(terms, True) and terms.has_kernel()
        return near & (paired.is_crowded(terms, frame) if sparse else True)

    return lax.platform_dependent(cpu=lambda: near, default=on_accelerator)


def remember(terms: Terms, frame: Frame, data: blocks.Data) -> Any:
    """The first `memory` for a run of many passes."""
    kernel = _on_cpu(terms, frame, data)
    if kernel is lanes and not control.is_plain():  # A plain run has merged them already.
        return repeats.merged_and_padded(blocks.source(data))
    sorts = kernel is pruned or (kernel is lanes and pruned.leads(terms, frame, data))
    return pruned.init(terms, frame, data) if sorts else None


def expect(
    terms: Terms,
    frame: Frame,
    data: blocks.Data,
    memory: Any = None,
    tries_quadratic: bool = True,
    then: Callable[[Result], Any] = control.fetched,
) -> tuple[Any, Any]:
    """The statistics and the log-likelihood, and what the kernels keep for the next pass.

    Args:
        tries_quadratic: If not, the memory is sure to be brought up to date.
        then: What is made of the statistics and the log-likelihood. A plain call applies it to
            each attempt before it looks at the accuracy, so that it is queued behind the pass.
    """

    def begun(found: Expectation) -> tuple[Expectation, Any]:
        following = then(found[:2]) if control.is_plain() else None
        return control.fetched(found), following

    tried: Any = None if control.is_plain() else _nothing(terms, frame, data), None
    if tries_quadratic and may_overlap(terms, frame, data):
        attempt = lambda: begun(quadratic.expect(terms, frame, data, None)[0])
        tried = control.when(is_promising(terms, frame), attempt, tried)

    def measure(state: tuple) -> tuple:
        old, _, memory, attempt = state
        again = frame if old is None else choose(attempt == 0, frame, frame.around(old.statistics))
        new, memory = _carefully(terms, again, data, memory)
        return *begun(new if old is None else choose(old.accurate, old, new)), memory, attempt + 1

    def unfinished(state: tuple) -> Any:
        found, *_, attempt = state
        if control.is_plain():
            return found is None or must_repeat(found, attempt)
        return any_in_batch(must_repeat(found, attempt))

    found, following, memory, _ = control.while_loop(unfinished, measure, (*tried, memory, 0))
    return following if control.is_plain() else then(found[:2]), memory


def _carefully(
    terms: Terms, frame: Frame, data: blocks.Data, memory: Any
) -> tuple[Expectation, Any]:
    on_cpu, elsewhere = _on_cpu(terms, frame, data, memory), _elsewhere(terms, frame, data)
    by = lambda kernel: partial(kernel.expect, terms, frame, data, memory)
    if not machine.is_cpu():
        return by(elsewhere)()
    if control.is_plain() or on_cpu is elsewhere:
        return by(on_cpu)()
    # A program that is traced on a CPU may yet be compiled for another device.
    return lax.platform_dependent(cpu=by(on_cpu), default=by(elsewhere))


def _nothing(terms: Terms, frame: Frame, data: blocks.Data) -> Expectation:
    shapes = jax.eval_shape(lambda: centred.expect(terms, frame, data, None)[0])
    return optax.tree.zeros_like(shapes)


@jax.custom_jvp
def expect_once(terms: Terms, frame: Frame, rows: Rows) -> Result:
    """`expect` within one program, with a derivative and with no memory."""
    return expect(terms, frame, rows)[0]


@partial(expect_once.defjvp, symbolic_zeros=True)
def _expect_jvp(primals: tuple, tangents: tuple) -> tuple[Result, Result]:
    """With the right origins known, one centred pass is accurate, and plain enough to transpose."""
    result = expect_once(*primals)

    def once(terms: Terms, frame: Frame, rows: Rows) -> Result:
        frame = replace(frame, origins=lax.stop_gradient(result[0].mean))
        if rows.length is not None:  # Reverse mode needs a loop of known length.
            rows = replace(rows, weights=rows.counted, length=None)
        return centred.expect(terms, frame, rows, None)[0][:2]

    return result, sparse_jvp(once, primals, tangents)
