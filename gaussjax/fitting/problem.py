"""A call to a fitting function, checked: the rows, what is asked, and any fault in either."""

from dataclasses import replace
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from gaussjax.core import effort, inputs
from gaussjax.core.pytree import is_concrete, pytree
from gaussjax.core.rows import Rows
from gaussjax.fitting.census import Census, refuse, take_census
from gaussjax.fitting.maximisation import Spec
from gaussjax.fitting.options import Options, column_names, pack
from gaussjax.fitting.result import Status, first_flagged
from gaussjax.mixture import Mixture


@pytree
class Problem:
    """The rows, what is asked of the model, and what a look at the rows found."""

    rows: Rows
    spec: Spec
    census: Census

    def faults(self, k: int) -> dict[Status, Array]:
        return faults(self.census, self.spec, k, self.rows.missing)

    def floats(self, k: int) -> int:
        """About the scratch memory that a pass over one chunk takes."""
        n, d = self.rows.x.shape
        per_column = min(n, 4096) * (1 if self.rows.complete else d) + d * self.spec.structure.dense
        return 3 * k * d * per_column

    def fault(self, k: int) -> Int[Array, ""]:
        """The status that the input earns, or −1 if it is sound."""
        return first_flagged(self.faults(k))


def faults(census: Census, spec: Spec, k: int, missing: bool) -> dict[Status, Array]:
    used = k if spec.active is None else spec.active.sum(dtype=np.int32)
    fewest = 0 if spec.informed else 1 if spec.frozen is not None else used
    return census.faults(used, fewest, missing)


@overload
def pose(
    x: Any, start: Mixture, options: Options, *, whole: bool = True
) -> tuple[Problem, Mixture]: ...
@overload
def pose(x: Any, start: int, options: Options, *, whole: bool = True) -> tuple[Problem, None]: ...
def pose(
    x: Any, start: Mixture | int, options: Options, *, whole: bool = True
) -> tuple[Problem, Mixture | None]:
    """Checks a call, given its start or its number of components. Returns the start, cast to fit.

    `whole` is false if `x` may be only a part of the data, and so need not be enough for a fit.
    """
    rows, spec, model = pack(x, start, options)
    k = model.n_components if model else inputs.count(start, "n_components")
    if not is_concrete(rows):
        if options.get("missing") is None and is_concrete(rows.x):
            with inputs.eagerly(rows.x):
                rows = replace(rows, missing=bool(jnp.isnan(rows.x).any()))
        return Problem(rows, spec, take_census(rows)), model
    with inputs.eagerly(rows):
        census = effort.matched(take_census, rows, 4 * rows.x.size)(rows)
    found = jax.device_get(census)
    if options.get("missing") is None:
        rows = replace(rows, missing=bool(found.has_nan))
    check(found, spec, k, rows.missing, column_names(x), whole)
    return Problem(rows, spec, census), model


def check(
    census: Census, spec: Spec, k: int, missing: bool, names: list | None, whole: bool
) -> None:
    """Raises if a census, on the host, shows a fault."""
    with np.errstate(all="ignore"):
        found = faults(census, spec, k, missing)
    if not whole:
        del found[Status.EMPTY_COLUMN], found[Status.TOO_FEW_ROWS]
    refuse(found, names)
