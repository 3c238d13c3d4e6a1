import os
import subprocess
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]


class Installation:
    """Staged under DESTDIR and then moved to its prefix, as a package would be."""

    def __init__(self, folder):
        self.stage, self.prefix = folder / "stage", folder / "prefix"
        self.staged_prefix = self.stage / self.prefix.relative_to("/")
        self.config = self.stage / "etc/gatekeeper/gatekeeper.yaml"
        self.command = self.prefix / "bin/gatekeeper"
        self.unit = self.prefix / "lib/systemd/system/gatekeeper.service"

    def install(self, **settings):
        where = {"DESTDIR": str(self.stage), "PREFIX": str(self.prefix), **settings}
        return subprocess.run(
            [CHECKOUT / "scripts/install-host"], env=os.environ | where, capture_output=True, text=True, umask=0o077
        )


@pytest.fixture(scope="session")
def installation(tmp_path_factory):
    assert (CHECKOUT / "build/wheels").is_dir(), "run this with `make test-service`"
    made = Installation(tmp_path_factory.mktemp("installation"))
    done = made.install()
    assert done.returncode == 0, done.stdout + done.stderr
    made.staged_prefix.rename(made.prefix)
    return made
