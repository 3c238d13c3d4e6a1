"""The updates and options that are judged are those that a real `git receive-pack` hands to its hook."""

import hashlib
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from tests.fuzz.targets import pkt_line

WORDS, seeds = pkt_line.WORDS, pkt_line.seeds

_HOOK = """#!/bin/sh
cat > updates
env -0 > environment
exit 1
"""
_PACK = b"PACK\0\0\0\2\0\0\0\0"


def check(data):
    body = pkt_line.framed(data)
    push = pkt_line.read([body])
    if push in (None, "refused"):
        return False
    repository = Path(_repository().name)
    (repository / "updates").unlink(missing_ok=True)
    _git("receive-pack", "--stateless-rpc", repository, input=body + _PACK + hashlib.sha1(_PACK).digest())
    if not (repository / "updates").exists():
        return False  # git refused it
    updates = "".join(f"{old} {new} {ref}\n" for ref, old, new in push.updates)
    assert (repository / "updates").read_bytes() == updates.encode()
    variables = dict(entry.partition(b"=")[::2] for entry in (repository / "environment").read_bytes().split(b"\0"))
    options = [variables[b"GIT_PUSH_OPTION_%d" % n] for n in range(int(variables[b"GIT_PUSH_OPTION_COUNT"]))]
    assert options == [option.encode() for option in push.options]
    assert all(_is_valid(update.ref) for update in push.updates)
    return True


@cache
def _is_valid(ref):
    return _git("check-ref-format", ref).returncode == 0


@cache
def _repository():
    folder = tempfile.TemporaryDirectory()
    _git("init", "--bare", "--template=", folder.name, check=True)
    _git("-C", folder.name, "config", "receive.advertisePushOptions", "true", check=True)
    hook = Path(folder.name, "hooks", "pre-receive")
    hook.parent.mkdir()
    hook.write_text(_HOOK)
    hook.chmod(0o755)
    return folder


def _git(*arguments, **options):
    environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    return subprocess.run(["git", *arguments], env=environment, capture_output=True, **options)
