"""From the text of an agent's settings to a copy without logins or keys. No I/O."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from string import Template
from typing import Any

import tomlkit
import yaml

from gatekeeper.config.document import plain_value
from gatekeeper.sandbox.agents.profile import Settings

REMOVED = b"REMOVED"

# The keys of common services, a token after its scheme, and the login in a URL.
_KEY = re.compile(
    rb"\b(?:sk-|sk_live_|gh[opsur]_|github_pat_|glpat-|xox[a-z]-|hf_|npm_|AIza)(?=[\w-]{0,64}[0-9])[\w-]{20,}"
    rb"|\bA[KS]IA[0-9A-Z]{16}\b|(?<=[Bb]earer )(?=[\w.~+/-]{0,64}[0-9])[\w.~+/-]{16,}=*"
    rb"|(?<=://)[\w.%+-]{0,256}:[\w.%+~!$&*=-]{1,256}(?=@)"
)
_STRING = r'("(?:[^"\\\n]|\\.)*")'
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|/\*.*?\*/", re.DOTALL)
_LAST_COMMA = re.compile(rf"{_STRING}|,(?=\s*[\]}}])")


def without_keys(content: bytes, keys: Iterable[bytes]) -> bytes:
    """Replace `keys`, and whatever has the form of one."""
    for key in keys:
        content = content.replace(key, REMOVED)
    return _KEY.sub(REMOVED, content)


def edited(content: bytes, wanted: Settings, facts: Mapping[str, str]) -> bytes:
    """Apply `keep`, `drop`, `default` and `set`, in which `${NAME}` stands for one of `facts`. Raises ValueError."""
    tree = _parsed(content.decode("utf-8-sig"), wanted.path)
    if not isinstance(tree, dict):
        raise ValueError("expected keys and values")
    keep = wanted.keep or (("*",) if wanted.drop else ())
    tree = _selected(tree, [key.split(".") for key in keep], keep=True)
    tree = _selected(tree, [key.split(".") for key in wanted.drop], keep=False)
    tree = _merged(json.loads(wanted.default or "{}"), tree)
    quoted = {name: json.dumps(value)[1:-1] for name, value in facts.items()}
    tree = _merged(tree, json.loads(Template(wanted.set or "{}").safe_substitute(quoted)))
    if wanted.path.endswith(".toml"):
        return tomlkit.dumps(tree).encode()
    return (yaml.safe_dump(tree) if wanted.path.endswith("ml") else json.dumps(tree, indent=2) + "\n").encode()


def _parsed(text: str, path: str) -> Any:
    if path.endswith(".toml"):
        return tomlkit.loads(text).unwrap()
    if path.endswith("ml"):
        return plain_value(text) or {}
    text = _COMMENT.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text)
    return json.loads(_LAST_COMMA.sub(lambda found: found[1] or "", text).rstrip() or "{}")


def _selected(tree: dict[Any, Any], patterns: Sequence[list[str]], *, keep: bool) -> dict[Any, Any]:
    """With only the keys that the patterns match, or without them. A pattern has a part for each level."""
    found = {}
    for key, value in tree.items():
        rests = [rest for first, *rest in patterns if fnmatchcase(str(key), first)]
        if rests and all(rests) and isinstance(value, dict):
            if (inner := _selected(value, rests, keep=keep)) or not keep:
                found[key] = inner
        elif ([] in rests) == keep:
            found[key] = value
    return found


def _merged(tree: Any, added: Any) -> Any:
    if isinstance(tree, dict) and isinstance(added, dict):
        return tree | {key: _merged(tree.get(key), value) for key, value in added.items()}
    return added
