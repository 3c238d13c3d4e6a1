"""What a run waits for before its command starts. Imports are most of it."""

import re
import subprocess
import sys

import pytest

from gatekeeper.daemon import forker

pytestmark = pytest.mark.exec

ONLY_FOR_A_FILE = {"yaml", "gatekeeper.config.load"}
ONLY_FOR_A_DAEMON = {
    "asyncio",
    "ssl",
    "cel_expr_python",
    "gatekeeper.policy.schema",
    "gatekeeper.daemon.supervisor.daemon",
}
RULES = "rules: [{name: docs, hosts: [docs.forge.test]}]"


def imported_by(gatekeeper, *flags):
    done = gatekeeper("run", *flags, "--", "true", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode == 0, done.stderr
    return set(re.findall(r"(?m)^import time:.*\| +(\S+)$", done.stderr))


def test_a_joined_run_imports_nothing_of_a_daemons(gatekeeper):
    gatekeeper.serve(RULES)
    heavy = ONLY_FOR_A_FILE | ONLY_FOR_A_DAEMON
    assert not heavy & imported_by(gatekeeper)
    assert heavy <= imported_by(gatekeeper, "-c", gatekeeper.config(RULES))


def test_a_private_runs_workers_are_forked_from_code_that_the_proxy_has_anyway():
    def modules(*names):
        program = f"import sys, {', '.join(names)}; print(*sys.modules)"
        return set(subprocess.check_output([sys.executable, "-c", program], text=True).split())

    assert modules(*forker.COMMON) < modules("gatekeeper.daemon.proxy.__main__")


def test_the_code_that_forked_workers_share_draws_no_random_value_at_import():
    program = f"import os; os.urandom = None; import {', '.join(forker.COMMON)}"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_run_with_no_file_and_no_preset_imports_no_reader_of_either(gatekeeper):
    heavy = {"yaml", "gatekeeper.config.discovery"}
    assert not heavy & imported_by(gatekeeper, "--allow", "docs.forge.test")
    assert heavy <= imported_by(gatekeeper, "--preset", "npm:hosts=docs.forge.test")
