"""Both halves of the soak, at the smallest size at which they still do everything."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.system
@pytest.mark.parametrize("half", ["load", "faults"])
def test_the_miniature_passes(half, tmp_path):
    words = [sys.executable, "-m", "tests.soak", "--small", "--seed", "1", "--minutes", "5", "--only", half]
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | {"TMPDIR": str(tmp_path)}}
    done = subprocess.run(words, capture_output=True, text=True, **options)
    assert (done.returncode, done.stdout.splitlines()[-1:]) == (0, ["passed"]), done.stdout + done.stderr
