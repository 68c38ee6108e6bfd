"""Matches a frame's columns to a model's by name, so that their order cannot matter."""

from typing import Any

import numpy as np

from gaussjax.core.naming import Names


def _labels(x: Any) -> tuple:
    plain = lambda label: int(label) if isinstance(label, int | np.integer) else str(label)
    return tuple(map(plain, x))


def names_of(x: Any) -> Names:
    """A frame's names. Columns that are merely numbered in order have none."""
    if not is_frame(x):
        return None
    names = _labels(x.columns)
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"The frame has two columns called {twice!r}. Rename or drop one.")
    return None if names == tuple(range(len(names))) else names


def is_frame(x: Any) -> bool:
    return hasattr(x, "columns") and hasattr(x, "shape")


def in_order(x: Any, wanted: Names, name: str = "x") -> Any:
    """A frame, or one row of it, with its columns in a model's order. All else goes by position."""
    if not is_frame(x):
        is_row = wanted and hasattr(x, "iloc") and set(_labels(x.index)) == set(wanted)
        return x.iloc[list(map(_labels(x.index).index, wanted or ()))] if is_row else x
    found = names_of(x)
    if wanted is None or found in (None, wanted):
        return x
    if set(found) != set(wanted):
        lacking, extra = (
            [n for n in a if n not in b] for a, b in ((wanted, found), (found, wanted))
        )
        problem = (
            f"lacks the column {lacking[0]!r}" if lacking else f"has an extra column, {extra[0]!r}"
        )
        raise ValueError(
            f"{name} {problem}. Pass the columns {_listed(wanted)}, or to go by position, an array."
        )
    return x[[list(x.columns)[j] for j in map(found.index, wanted)]]


def by_column(table: Any, wanted: Names) -> Any:
    """A series or a square frame indexed by column, such as `frame.cov()`, in this order."""
    for _ in range(2 if is_frame(table) and hasattr(table, "iloc") else 0):
        table = (
            in_order(table, wanted).T
            if set(_labels(table.columns)) == set(wanted or ())
            else table.T
        )
    return table if is_frame(table) else in_order(table, wanted)


def matched(x: Any, wanted: Names, name: str = "x") -> Any:
    """`in_order` for a whole model. One with no names cannot tell why numbers are out of order."""
    found = names_of(x)
    if wanted is None and found and set(found) == set(range(len(found))):
        raise ValueError(
            f"The columns of x are numbered {_listed(found)}, and the model has no names. "
            "Sort them, or to go by position, pass an array."
        )
    return in_order(x, wanted or None, name)


def agreed(first: Names, second: Names) -> Names:
    """The names of two things that are to be combined column by column."""
    if first and second and first != second:
        raise ValueError(
            f"One has the columns {_listed(first)}, and the other {_listed(second)}. "
            "Put them in the same order, as marginal(names) does for a model."
        )
    return first or second


def positions(indices: Any, names: Names) -> Any:
    """`indices`, with each name in it replaced by its column's number."""
    if isinstance(indices, str):
        indices = [indices]
    if (
        isinstance(indices, slice)
        or not np.iterable(indices)
        or not any(isinstance(i, str) for i in indices)
    ):
        return indices
    for index in indices:
        if isinstance(index, str) and index not in (names or ()):
            known = f"one of {_listed(names)}" if names else "fit the model to a frame"
            raise ValueError(f"There is no column {index!r}. Use a number, or {known}.")
    return [(names or ()).index(i) if isinstance(i, str) else i for i in indices]


def subset(names: Names, indices: Any) -> Names:
    return names and tuple(names[j] for j in indices)


def _listed(names: tuple) -> str:
    return "[" + ", ".join(map(repr, names[:8])) + ", ..." * (len(names) > 8) + "]"
