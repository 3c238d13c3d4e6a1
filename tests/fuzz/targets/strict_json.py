"""JSON that is accepted has the value that msgspec finds, within the limits, and in readings that CEL can hold."""

import json
import re
from unittest.mock import patch

import msgspec

from gatekeeper.core import limits
from gatekeeper.policy.inspectors import Unreadable, json_pieces, strict_json
from gatekeeper.policy.inspectors.variable import Words
from tests.fuzz.inputs import attempt

WORDS = ["\\u0000", "\\ud800", "\\udc00", '\\"', "\\\\", '"role":', '"ROLE":', "1e999", "NaN", "-0", "[" * 32, "]" * 32]
WORDS += ["9223372036854775808", "null", "true", "\u017f", "\ufeff", '{"a":']
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def check(data):
    text = data.decode(errors="ignore")
    whole = attempt(strict_json.parse, text, refusal=Unreadable)
    window = 1 + len(data) % 7 + len(data) // 16
    with patch.object(strict_json, "_AT_ONCE_BYTES", 0), patch.object(json_pieces, "_WINDOW_BYTES", window):
        assert repr(attempt(strict_json.parse, text, refusal=Unreadable)) == repr(whole), "it differs in pieces"
    try:
        value = strict_json.parse(text)
        readings = strict_json.readings(value)
        respelt = strict_json.respelt(readings[0], Words({"role": "role"}))
    except Unreadable as error:
        if "nested" in str(error) and (theirs := attempt(json.loads, text, refusal=(ValueError, RecursionError))):
            assert _depth(json.loads(text, object_pairs_hook=lambda pairs: [v for _, v in pairs])) > limits.JSON_DEPTH
        return False
    assert _depth(value) <= limits.JSON_DEPTH
    for reading in readings:
        assert b"\\u0000" not in msgspec.json.encode(reading).replace(b"\\\\", b"")  # half a surrogate pair would raise
    assert all(key == "role" or key.casefold() != "role" for key in _keys(respelt))
    try:
        theirs = msgspec.json.decode(text)
    except msgspec.DecodeError:
        assert _SURROGATE.search(text), "only half a surrogate pair may be read here and not there"
        return False
    assert value == _within_64_bits(theirs)
    return True


def _children(value):
    return list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else None


def _depth(value):
    depth, level = 0, [value]
    while containers := [children for children in map(_children, level) if children is not None]:
        depth, level = depth + 1, [child for children in containers for child in children]
    return depth


def _keys(value):
    yield from value if isinstance(value, dict) else ()
    for child in _children(value) or ():
        yield from _keys(child)


def _within_64_bits(value):
    if isinstance(value, dict):
        return {key: _within_64_bits(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_within_64_bits, value))
    return float(value) if isinstance(value, int) and not -(2**63) <= value < 2**63 else value


def seeds():
    texts = ['{"role": "user", "n": [1, -2.5e3, null, true, 18446744073709551616]}', '{"ROLE": "a\\u0000b", "role": 1}']
    texts += ['"[[\\"{{"', '["\\ud83d\\udd11", "\\ud800"]', '{"a": 1, "\\u0061": 2}', "[NaN]", " 1 "]
    texts += ["[" * depth + "]" * depth for depth in (limits.JSON_DEPTH, limits.JSON_DEPTH + 1)]
    return [text.encode() for text in texts]
