"""Builds of Python for old systems, such as uv's and conda's, lack some calls and constants of newer Linux."""

import re
from pathlib import Path

import pytest

import gatekeeper
from gatekeeper.linux import syscalls
from gatekeeper.linux.files import sealed_file

LACKING = re.compile(r"\b(os\.(pidfd_|memfd_|MFD_|P_PIDFD|closerange\()|signal\.pidfd_|fcntl\.F_(SEAL|\w+_SEALS))\w*")


def test_the_source_uses_none_of_them():
    sources = Path(gatekeeper.__file__).parent.rglob("*.py")
    assert [(path.name, found[0]) for path in sources for found in LACKING.finditer(path.read_text())] == []


def test_a_sealed_file_can_be_read_and_not_changed():
    file = sealed_file(b"terms")
    with Path(f"/proc/self/fd/{file.fileno()}").open("r+b", buffering=0) as opened:
        for change in (lambda: opened.write(b"x"), lambda: opened.truncate(1), lambda: opened.truncate(99)):
            with pytest.raises(PermissionError):
                change()
    assert file.read_all() == b"terms"


def test_a_process_id_is_not_cut_down_to_another():
    with pytest.raises(OSError, match="Invalid argument"):
        syscalls.pidfd_open((1 << 32) + 1)
