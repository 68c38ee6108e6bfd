"""Covariance structures: each counts its parameters, does its M-step and has unconstrained values.

mclust's three letters say whether the volume, the shape and the orientation are equal across
components (E), vary (V), or are those of the identity (I).
"""

from gaussjax.covariance.storage import Diagonal, Factors, Scalar, Storage
from gaussjax.covariance.structures.base import Structure
from gaussjax.covariance.structures.low_rank import LowRank
from gaussjax.covariance.structures.pooled import Pooled
from gaussjax.covariance.structures.rotated import Rotated

__all__ = ["COMMON", "MCLUST", "LowRank", "Structure", "label", "loosest", "resolve"]

MCLUST: dict[str, Structure] = {
    structure.name: structure
    for volume in "EV"
    for structure in (
        *(Pooled(volume, shape, full=False) for shape in "IEV"),
        *(Pooled(volume, shape, full=True) for shape in "EV"),
        Rotated(Pooled(volume, "V", full=False), orientation="E"),
        Rotated(Pooled(volume, "E", full=False), orientation="V"),
    )
}
COMMON = {"full": "VVV", "tied": "EEE", "diag": "VVI", "spherical": "VII"}
_ONE_DIMENSION = {"E": "EII", "V": "VII"}


def resolve(covariance: str | Structure) -> Structure:
    """The structure that `covariance=` names."""
    if isinstance(covariance, Structure):
        return covariance
    name = (
        (COMMON | _ONE_DIMENSION).get(covariance, covariance) if isinstance(covariance, str) else ""
    )
    if name not in MCLUST:
        raise ValueError(
            f"covariance={covariance!r} is not a structure. "
            f"Use one of {', '.join([*COMMON, *MCLUST])}, or LowRank(rank)."
        )
    return MCLUST[name]


def label(structure: Structure) -> str:
    """The name that people know best."""
    return {letters: word for word, letters in COMMON.items()}.get(structure.name, structure.name)


def loosest(scale: Storage) -> Structure:
    """The structure that asks no more than this storage does."""
    if isinstance(scale, Factors):
        return LowRank(scale.loadings.shape[-1])
    return resolve({Scalar: "spherical", Diagonal: "diag"}.get(type(scale), "full"))
