import os

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import gaussjax as gj
from gaussjax.core.naming import named
from tests.helpers import ROOT, STORAGES, close, from_labels, gaussian, mixture, overlapping

X, GROUPS = overlapping(d=4)
FIXTURES = ROOT / "tests" / "fixtures" / "v1"


def wishart():
    return gj.NormalInverseWishart.from_scale(np.arange(4), 2, 6, gaussian()[2])


MODELS = {f"gaussian_{s}": lambda s=s: gaussian(s)[0] for s in STORAGES}
MODELS |= {f"mixture_{s}": lambda s=s: mixture(s) for s in STORAGES}
MODELS |= {
    "mixture_tied": lambda: from_labels(X, GROUPS, "tied"),
    "canonical": lambda: gaussian()[0].to_canonical(),
    "masked": lambda: gaussian()[0].condition_on_mask(np.arange(4) < 2, X[0]),
    "channel": lambda: gj.conditional(gaussian()[0], [1]),
    "wishart": wishart,
    "student": lambda: wishart().predictive(),
    "prior": lambda: gj.MixturePrior.shared(wishart(), 2.0),
    "fit": lambda: gj.run_em(from_labels(X, GROUPS), X, 3),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_round_trip_is_exact_and_version_1_still_opens(name, tmp_path):
    model = MODELS[name]()
    gj.save(tmp_path / "model", model)
    again, old = gj.load(tmp_path / "model"), gj.load(FIXTURES / f"{name}.safetensors")
    bits = lambda tree: [(a.dtype, a.shape, a.tobytes()) for a in jax.tree.leaves(tree)]
    assert bits(again) == bits(model)
    assert jax.tree.structure(again) == jax.tree.structure(old) == jax.tree.structure(model)
    close(old, model, 1e-4)


def test_float64_is_never_quietly_rounded(tmp_path):
    with jax.enable_x64():
        g = gaussian()[0]
        gj.save(tmp_path / "g", g)
        close(gj.load(tmp_path / "g"), g, 0)
    with pytest.raises(ValueError, match="jax_enable_x64"):
        gj.load(tmp_path / "g")
    assert gj.load(tmp_path / "g", dtype="float32").mean.dtype == np.float32


def test_truncated_foreign_and_newer_files_are_named(tmp_path):
    path, whole = tmp_path / "file", (FIXTURES / "fit.safetensors").read_bytes()
    for content in (b"", whole[:20], whole[:-1], b"a,b\n1,2\n" * 9):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="truncated"):
            gj.load(path)
    for metadata, message in (
        (None, "not a gaussjax"),
        ({"gaussjax": "3"}, "Upgrade"),
        ({"gaussjax": "1"}, "damaged"),
    ):
        save_file({"a": np.zeros(1, np.float32)}, path, metadata)
        with pytest.raises(ValueError, match=message):
            gj.load(path)


def test_version_2_still_opens_with_its_names():
    fit = gj.load(FIXTURES.with_name("v2") / "fit.safetensors")
    assert fit.mixture.columns == ("a", "b", "c", 7)
    close(named(fit, None), MODELS["fit"](), 1e-4)


def test_any_changed_byte_is_refused_and_errors_name_the_users_path(tmp_path):
    gj.save(path := tmp_path / ("m" * 255), mixture())
    whole = path.read_bytes()
    for place in range(0, len(whole), 7):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 2]) + whole[place + 1 :])
        with pytest.raises(ValueError, match="mmmm"):
            gj.load(path)
    with pytest.raises(FileNotFoundError, match="absent/model'"):
        gj.save(tmp_path / "absent" / "model", mixture())


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    gj.save(tmp_path / "m", mixture())

    def full_disk(_):
        raise OSError("no space")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        gj.save(tmp_path / "m", mixture("diag"))
    close(gj.load(tmp_path / "m"), mixture(), 0)
    assert os.listdir(tmp_path) == ["m"]
