import os
import subprocess
import sys

import pytest

from gaussjax.core import extras
from tests.helpers import ROOT


def test_a_missing_extra_names_its_install_command():
    with pytest.raises(ImportError, match=r'pip install "gaussjax\[plot\]"'):
        extras.require("gaussjax_has_no_such_module", "plot")


def test_importing_changes_no_setting_and_needs_no_extra():
    program = (
        "import sys, jax; before = dict(jax.config.values); import gaussjax;"
        "assert all(jax.config.values[name] == value for name, value in before.items());"
        "assert not {'sklearn', 'matplotlib', 'tqdm', 'safetensors'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


def test_whole_fits_with_a_users_own_flags_and_every_shape_checked():
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    command = [sys.executable, "-B", "-m", "tests.tour"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
