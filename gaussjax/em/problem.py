"""A call to a fitting function, read and checked: the rows, the request, and any fault in them."""

from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from gaussjax.core import control
from gaussjax.core.arrays import Array, namespace, to_host
from gaussjax.core.naming import Names, named
from gaussjax.core.pytree import is_concrete, pytree
from gaussjax.core.status import Status, first_flagged
from gaussjax.data import blocks, columns, inputs
from gaussjax.data.census import Census, refuse, take_census
from gaussjax.data.reading import read_rows
from gaussjax.data.rows import Floats, Rows
from gaussjax.data.space import require_room
from gaussjax.distributions.log_joint import work_per_row
from gaussjax.distributions.mixture import Mixture
from gaussjax.em.options import ROW_OPTIONS, Options, read_request
from gaussjax.em.request import Request

T = TypeVar("T")


@pytree
class Problem:
    """The rows, what is asked of the model, and what a look at the rows found."""

    data: blocks.Data
    request: Request
    census: Census

    @staticmethod
    def of(data: blocks.Data, request: Request, census: Census) -> "Problem":
        return Problem(data, replace(request, family=request.family.knowing(census)), census)

    @property
    def rows(self) -> Rows:
        """The rows, or if they are in blocks, one of those."""
        return blocks.like(self.data)

    def faults(self, k: int, whole: bool = True) -> dict[Status, Array]:
        """`whole` is false if the rows may be only a part, and so need not be enough for a fit."""
        found = self.census.faults(k, self.request.fewest_rows(k), self.rows.missing)
        if not whole:
            del found[Status.EMPTY_COLUMN], found[Status.TOO_FEW_ROWS]
        return found

    def status(self, k: int, whole: bool = True) -> Int[Array, ""]:
        """The status that the input earns, or `RUNNING` if it is sound."""
        return first_flagged(self.faults(k, whole))

    def floats(self, k: int) -> Floats:
        """About the scratch memory that a pass over one chunk takes."""
        n, d = self.rows.x.shape
        per_column = min(n, 4096) * (1 if self.rows.complete else d)
        return 3 * k * d * (per_column + d * self.request.structure.dense)


def cut(rows: Rows, request: Request, k: int) -> blocks.Data:
    """The rows, ready for steps of EM."""
    data = blocks.cut(rows, k * work(rows, request))
    if isinstance(data, Rows) and data.is_small:  # With every field, all such jobs share a program.
        weights = replace(data, missing=False).counted
        labels = np.full(len(data), -1, np.int32) if data.labels is None else data.labels
        return replace(data, weights=weights, labels=labels)
    return data


def work(rows: Rows, request: Request) -> float:
    """That of a step, on one row and one component."""
    return work_per_row(request.structure.dense, getattr(request.structure, "rank", 0), rows)


class Call(NamedTuple):
    """What `read` makes of a call.

    Attributes:
        problem: With the rows ready for the driver that is in charge.
        start: The start, if there is one, in the rows' precision and without names.
        rows: The rows as they were, before they were cut into blocks.
        columns: The names that the result is to have.
    """

    problem: Problem
    start: Any
    rows: Rows
    columns: Names

    def deliver(self, result: T) -> T:
        return named(control.delivered(result), self.columns)

    def whole(self) -> Problem:
        """The problem, for work that must be one program."""
        return replace(self.problem, data=blocks.whole(self.rows))


def expected_names(start: Mixture | None, options: Options) -> Names:
    """Those that a start or a prior has been given, which the rows must then follow."""
    known = getattr(getattr(options.get("prior"), "components", None), "columns", None)
    return columns.agreed(start.columns if start else None, known)


def read(
    x: Any, start: Mixture | int, options: Options, *, whole: bool = True, names: Names = None
) -> Call:
    """Checks a call, given its start or its number of components, and any names that `x` lacks."""
    model = None if isinstance(start, int) else start
    if model is not None:
        inputs.require_kind(model, "The start", Mixture)
    names = names or expected_names(model, options) or (None if model else columns.names_of(x))
    names, x = names or columns.names_of(x), inputs.numeric(columns.matched(x, names), "x")
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    dtype = inputs.float_dtype(x if model is None or is_float else model.means)
    rows = read_rows(x, dtype, names, **{name: options.get(name) for name in ROW_OPTIONS})
    k, d = start if isinstance(start, int) else start.n_components, rows.x.shape[1]
    model = None if model is None else read_start(model, d, dtype)
    request, detect = read_request(k, d, dtype, model, options), options.get("missing") is None

    if not is_concrete(rows):
        if detect and is_concrete(rows.x):
            with control.plainly():
                rows = replace(rows, missing=bool(namespace(rows.x).isnan(rows.x).any()))
        problem = Problem.of(rows, request, take_census(rows))
    else:
        with control.plainly(), np.errstate(all="ignore"):
            data = cut(rows, request, k)
            census = to_host(take_census(data))
            if detect and census.has_nan:
                data = cut(rows := replace(rows, missing=True), request, k)
                census = to_host(take_census(data))
            refuse(Problem(data, request, census).faults(k, whole), names)
        problem = Problem.of(data if control.is_plain() else rows, request, census)
    return Call(problem, model and problem.request.family.adopt(model), rows, names)


def read_start(model: Mixture, d: int, dtype: Any) -> Mixture:
    inputs.require_shape(model.weights, "The start's weights", ("K",))
    if d != model.n_features:
        raise ValueError(f"x has {d} columns. Pass an array of shape (N, {model.n_features}).")
    for leaf in jax.tree.leaves(model):
        inputs.require(leaf, np.isfinite, Status.INVALID_START.message)
    model = named(to_host(model) if is_concrete(model) else model, None)
    if isinstance(model.weights, np.ndarray) and not model.is_valid():
        model = replace(model, weights=model.shares)
    require_room(model.means, model.space.extent()[1], dtype, "a mean of the start")
    return inputs.converted(model, dtype)
