"""JSON that every parser reads the same way, in a form that CEL can take."""

import gc
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any, ClassVar

import jiter

from gatekeeper.core import limits
from gatekeeper.core.pacing import batches, paced, pause
from gatekeeper.policy.inspectors import NO_ITEM, Body, Inspector, Item, Unreadable, check_plain, json_pieces
from gatekeeper.policy.inspectors.json_pieces import NOT_JSON, REPEATED_KEY, TOO_DEEP, TOO_MANY
from gatekeeper.policy.inspectors.variable import Variable, Words
from gatekeeper.policy.model import Request

GRAPHQL_DOCUMENT = "application/graphql"

_CHARSET = re.compile(r"charset\s*=\s*\"?([^\s;\"]*)")
_HIGH, _LOW = rb"[dD][89abAB][0-9a-fA-F]{2}", rb"[dD][c-fC-F][0-9a-fA-F]{2}"
_HALF_A_PAIR = re.compile(rb"\\u(?:%b(?!\\u%b)|(?<!\\u%b\\u)%b)" % (_HIGH, _LOW, _HIGH, _LOW))
_AT_ONCE_BYTES, _AT_ONCE_COMMAS = 1 * limits.MIB, 30_000  # a text within both is parsed in one call
_BYTES_FOR_A_VALUE = 100  # searching so much text takes as long as looking at one value
_KEYS_AT_ONCE = 8192
_LARGEST_DOUBLE = 1.7976931348623157e308
_NOT_FINITE = "the JSON has a number that is not finite"
_CAUSES = {  # by the start of jiter's message, which can quote a key
    "Detected duplicate key": REPEATED_KEY,
    "recursion limit": TOO_DEEP,
    "number out of range": _NOT_FINITE,
    "invalid unicode code point": "the body is not UTF-8",
}


class JsonInspector(Inspector):
    """Gives a whole body as `request.json`."""

    name = "json"
    variables: ClassVar = {"request.json": Variable("dyn", "body", has_client_keys=True)}

    def items(self, body: Body, reads: frozenset[str]) -> list[list[Item]]:
        if body.request.media_type == GRAPHQL_DOCUMENT and any(name.startswith("graphql.") for name in reads):
            return [[NO_ITEM]]
        return [[Item("", {"request.json": value})] for value in readings_of(body)] or [[NO_ITEM]]

    def respelt(self, value: Any, words: Words) -> Any:
        return respelt(value, words)


def readings_of(body: Body) -> list[Any]:
    """The `readings` of a whole body, parsed once for all inspectors. An empty body has none."""
    return body.once(JsonInspector.name, lambda: read(body))


def read(body: Body) -> list[Any]:
    """As `readings_of`, but nothing is kept. Raises BodyNeeded or Unreadable."""
    data = body.whole()
    _check_label(body.request, data)
    if not data:
        return []
    value, has_nul = _parsed(data)
    return readings(value) if has_nul else [value]


def text_of(request: Request, body: bytes) -> str:
    """The body, if its headers leave no doubt that it is plain UTF-8 and not a form."""
    _check_label(request, body)
    try:
        return body.decode()
    except UnicodeDecodeError:
        raise Unreadable("the body is not UTF-8") from None


def parse(text: str) -> Any:
    """Parse a text within the limits on values and depth. A repeated key, NaN or infinity is Unreadable.

    CEL can hold neither half a surrogate pair, which becomes U+FFFD, nor an integer past 64 bits, which becomes a
    double as in JavaScript.
    """
    return _parsed(text.encode(errors="surrogatepass"))[0]


def readings(value: Any) -> list[Any]:
    """A parsed value as a server sees it that ends a string at NUL, if that differs; and then as most servers do.

    CEL cannot hold NUL.
    """
    usual, careless = _rewritten(value, {}, cut=False), _rewritten(value, {}, cut=True)
    pause()
    return [usual] if careless == usual else [careless, usual]


def respelt(value: Any, words: Words) -> Any:
    """A value as a server sees it that matches keys in any case, as Go does; or else the same object."""
    spellings = {**words.others, **words.keys}
    return _rewritten(value, spellings, cut=False) if _has_miscased(value, spellings) else value


def members(value: Any, *names: str) -> list[Any]:
    """The values under some keys of a message; None for one that is absent."""
    if not isinstance(value, dict):
        raise Unreadable("a part of the message is not a JSON object")
    folded = {name.casefold() for name in names}
    if any(key not in names and key.casefold() in folded for key in paced(value)):
        raise Unreadable(f"one of the keys {', '.join(names)} is written in another case")
    return [value.get(name) for name in names]


def batch(value: Any) -> list[Any]:
    """The items of a list, or a lone message as a batch of one."""
    items = value if isinstance(value, list) else [value]
    if not 0 < len(items) <= limits.BATCH_ITEMS:
        raise Unreadable(f"a batch must have from 1 to {limits.BATCH_ITEMS} items")
    return items


def children(values: Iterable[Any]) -> list[Any]:
    """The items of the lists and the values of the objects among some parsed values, in no set order."""
    return gc.get_referents(*values)  # several times as fast as a loop


def _has_miscased(value: Any, spellings: Mapping[str, str]) -> bool:
    return any(spellings.get(key.casefold(), key) != key for _, values in _walk(value) for key in _keys_in(values))


def _walk(value: Any) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """A value and all that is in it, in batches, each with its depth."""
    level, depth = [value], 0
    while level:
        following = []
        for values in batches(level):
            yield depth, values
            following += children(values)
        level, depth = following, depth + 1


def _keys_in(values: tuple[Any, ...]) -> Iterable[str]:
    objects = [value for value in values if type(value) is dict]
    are_many = sum(map(len, objects)) > _KEYS_AT_ONCE
    return chain.from_iterable(batches(chain(*objects))) if are_many else set().union(*objects)


def _rewritten(value: Any, spellings: Mapping[str, str], *, cut: bool) -> Any:
    if isinstance(value, str):
        return _without_nul(value, cut=cut)
    if not isinstance(value, list | dict):
        return value
    pause()
    if isinstance(value, list):
        return [_rewritten(item, spellings, cut=cut) for item in paced(value)]
    if not spellings and "\0" not in "".join(value):
        return {key: _rewritten(item, spellings, cut=cut) for key, item in paced(value.items())}
    rewritten, displaced = {}, set()
    for key, item in paced(value.items()):
        name = _without_nul(key, cut=cut)
        name = spellings.get(name.casefold(), name) if spellings else name
        if name != key and name in displaced:
            raise Unreadable("the JSON spells one key in several ways")
        if name != key or name not in displaced:  # the odd spelling wins, so that it gets judged
            rewritten[name] = _rewritten(item, spellings, cut=cut)
        if name != key:
            displaced.add(name)
    return rewritten


def _without_nul(text: str, *, cut: bool) -> str:
    return text.partition("\0")[0] if cut else text.replace("\0", "\ufffd")


def _check_label(request: Request, body: bytes) -> None:
    kind = check_plain(request)
    if any(charset not in ("utf-8", "utf8") for charset in _CHARSET.findall(kind)):
        raise Unreadable("the body's charset is not UTF-8")
    # `curl -d` calls everything a form. That is harmless while a form parser would find no field in it.
    if "multipart/" in kind or ("x-www-form-urlencoded" in kind and (b"=" in body or b"&" in body)):
        raise Unreadable("the body is labelled as a form; send Content-Type: application/json")


def _parsed(data: bytes) -> tuple[Any, bool]:
    """The value, and whether it has a NUL."""
    load = partial(_loaded, whole_size=len(data))
    is_short = len(data) <= _AT_ONCE_BYTES and data.count(b",") <= _AT_ONCE_COMMAS
    holder = [load(data) if is_short else json_pieces.parse(data, load)]
    count, has_large = 0, False
    for depth, values in _walk(holder[0]):
        count, kinds = count + len(values), set(map(type, values))
        if depth >= limits.JSON_DEPTH and (dict in kinds or list in kinds):
            raise Unreadable(TOO_DEEP)
        if int in kinds or float in kinds:
            has_large = has_large or any(map(_is_large, values))
    if 2 * count > limits.JSON_VALUES:  # an empty list or object counts as two values
        count += sum(values.count([]) + values.count({}) for _, values in _walk(holder[0]))
    if count > limits.JSON_VALUES + 1:
        raise Unreadable(TOO_MANY)
    for _, values in _walk(holder) if has_large else ():
        for container in values:
            if isinstance(container, list | dict):
                _make_doubles(container)
    may_have_nul = count * _BYTES_FOR_A_VALUE < len(data) or b"\\u0000" in data  # JSON has no other way to write one
    return holder[0], may_have_nul and _has_nul(holder[0])


def _has_nul(value: Any) -> bool:
    texts = (chain(values, _keys_in(values)) for _, values in _walk(value))
    return any([text for text in some if type(text) is str and "\0" in text] for some in texts)


def _is_large(value: Any) -> bool:
    return type(value) in (int, float) and not -(2**63) <= value < 2**63


def _loaded(data: bytes, whole_size: int, *, may_mend: bool = True) -> Any:
    pause()
    try:
        return jiter.from_json(data, catch_duplicate_keys=True, cache_mode="keys")
    except ValueError as error:
        message = str(error)
    cause = next((cause for start, cause in _CAUSES.items() if message.startswith(start)), None)
    if cause is None and may_mend and "hex escape" in message and b"\0" not in data:
        if whole_size > limits.MENDED_JSON_BYTES:
            raise Unreadable(f"JSON of over {limits.MENDED_JSON_BYTES} bytes may not have half a surrogate pair")
        pause()
        mended = _HALF_A_PAIR.sub(rb"\\ufffd", data.replace(b"\\\\", b"\0"))
        pause()
        return _loaded(mended.replace(b"\0", b"\\\\"), whole_size, may_mend=False)
    raise Unreadable(cause or NOT_JSON)


def _make_doubles(container: Any) -> None:
    pause()
    for key in paced(container.keys() if isinstance(container, dict) else range(len(container))):
        if _is_large(item := container[key]):
            if not abs(item) <= _LARGEST_DOUBLE:  # NaN fails this too
                raise Unreadable(_NOT_FINITE)
            container[key] = float(item)
