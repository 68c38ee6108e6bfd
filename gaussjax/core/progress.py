"""Progress bars, for the calls that Python drives."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from gaussjax.core import control, extras

T = TypeVar("T")

# Takes how many are done, and by keyword any figures to show beside that.
Counter = Callable[..., None]


def with_progress(items: Iterable[T], shown: bool, unit: str) -> Iterable[T]:
    """`items`, behind a progress bar if one was asked for."""
    return extras.require("tqdm.auto", "progress").tqdm(items, unit=f" {unit}") if shown else items


@contextlib.contextmanager
def counting(shown: bool, unit: str) -> Iterator[Counter]:
    """A bar with no known end. One program has no Python to report to, and shows none."""
    if not (shown and control.is_plain()):
        yield lambda done, **figures: None
        return
    with extras.require("tqdm.auto", "progress").tqdm(unit=f" {unit}") as bar:

        def count(done: int, **figures: Any) -> None:
            bar.set_postfix(figures, refresh=False)
            bar.update(done - bar.n)

        yield count
