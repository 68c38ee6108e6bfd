"""The family that a call's options, or else its start, ask for."""

from typing import Any

import numpy as np

from gaussjax.covariance import structures
from gaussjax.data import inputs
from gaussjax.distributions.background import BackgroundMixture, read_box
from gaussjax.distributions.mixture import Mixture
from gaussjax.distributions.student import StudentMixture, read_dof
from gaussjax.em.families.background import Background
from gaussjax.em.families.base import Family
from gaussjax.em.families.student import FIRST_DOF, Student


def read_family(k: int, d: int, dtype: Any, start: Mixture | None, options: Any) -> Family:
    family, dof, box = (options.get(n) for n in ("family", "degrees_of_freedom", "background"))
    if family is None:
        family = "student" if isinstance(start, StudentMixture) or dof is not None else "gaussian"
    if isinstance(start, BackgroundMixture) and (box is None or box is True):
        box = (start.low, start.high)
    has_box = box is not None and box is not False
    if not isinstance(family, Family) and family not in ("gaussian", "student"):
        raise ValueError(
            f'family={family!r} is unknown. Use "gaussian" or "student". For variational Bayes, '
            "call fit_variational, which chooses K itself."
        )
    if dof is not None and family != "student":
        raise ValueError('degrees_of_freedom= is for family="student". Leave one of them out.')
    if has_box and family != "gaussian":
        raise ValueError(
            "background= is for plain Gaussian mixtures: heavy tails or a spare component would "
            "claim the same stray rows. Leave one of them out."
        )
    if isinstance(family, Family):
        _require_variational(start, options)
        return inputs.converted(family, dtype)
    if family == "student":
        return _student(k, dtype, start, dof)
    return Background(None if box is True else read_box(box, d, dtype)) if has_box else Family()


def _student(k: int, dtype: Any, start: Mixture | None, dof: Any) -> Student:
    if dof is None and isinstance(start, StudentMixture):
        dof = start.degrees_of_freedom if start.tails == "fixed" else start.tails
    if dof is not None and not isinstance(dof, str):
        return Student(read_dof(dof, k, dtype).reshape(-1), "fixed")
    if dof not in (None, "each", "shared"):
        raise ValueError(
            f'degrees_of_freedom={dof!r} is unknown. Use "each", "shared" or a number.'
        )
    return Student(np.full(1, FIRST_DOF, dtype), dof or "each")


def _require_variational(start: Mixture | None, options: Any) -> None:
    structure = structures.resolve(options.get("covariance") or getattr(start, "structure", "full"))
    if structure.name not in structures.COMMON.values():
        raise ValueError(
            f"Variational Bayes has no prior for {structure.name}. "
            f"Use one of {', '.join(structures.COMMON)}."
        )
    if options.get("frozen"):
        raise ValueError("Variational Bayes has no values to freeze. Pass a strong prior= instead.")
