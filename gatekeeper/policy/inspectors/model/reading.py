"""What the body of a call asks of the provider.

Tools and URLs are looked for everywhere, apart from the few places that hold the agent's own data. So one in a place
that an API gains later is found too.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import chain
from typing import Any, Literal, NamedTuple

from gatekeeper.core import limits
from gatekeeper.core.pacing import batches, paced, pause
from gatekeeper.policy.inspectors import Unreadable
from gatekeeper.policy.inspectors.model.routes import Api, Route
from gatekeeper.policy.inspectors.model.tools import LONGEST_WORD, always_searches, folded, kinds_of, unknown
from gatekeeper.policy.inspectors.strict_json import children

PROVIDERS_CHOICE = "default"  # among the names: the fallback that Anthropic picks for `fallbacks: "default"`

type _Role = Literal["skip", "input", "result", "tools", "url", "link", "data", "file", "uri", "mcp", "variables"]

_SCHEMAS = ("inputschema", "outputschema", "parameters", "schema", "jsonschema", "responseschema", "responsejsonschema")
_ROLES: dict[str, _Role] = {
    **dict.fromkeys((*_SCHEMAS, "functiondeclarations", "args", "arguments", "action", "headers"), "skip"),
    **dict.fromkeys(("metadata", "clientmetadata", "partmetadata", "attributes", "annotations", "citations"), "skip"),
    **dict.fromkeys(("functionresponse", "toolresponse"), "result"),
    **dict.fromkeys(("tool", "tools", "additionaltools"), "tools"),
    **dict.fromkeys(("fileid", "filedata"), "file"),
    **dict.fromkeys(("serverurl", "sourcewebsiteurl"), "skip"),  # one comes with `mcp`, and the other is only a credit
    **dict.fromkeys(("tabs", "statechanges"), "skip"),  # what the agent's own browser shows and has downloaded
    **dict.fromkeys(("inputexamples", "labels"), "skip"),
    "input": "input",
    "url": "url",
    "outputuriprefix": "link",  # a bucket, which can be anyone's, for what Gemini generates
    "fileuri": "uri",
    "data": "data",
    "mcpservers": "mcp",
    "variables": "variables",
}
_TOOL_LISTS = frozenset({"definition", "reference", "add", "replace", "remove"})  # of a change to the tools
_SWITCHES = {
    "websearchoptions": "web_search",
    "searchparameters": "web_search",
    "cachedcontent": "stored_prompt",
    "plugins": unknown("plugins"),
}
_STORED_INPUT = ("previousresponseid", "conversation", "cachedcontent", "thread", "container")
_OUTPUT_BOUNDS = ("maxtokens", "maxcompletiontokens", "maxoutputtokens")
# Some servers ignore a key that they do not know, so a limit holds only as its own API spells it.
_OWN_BOUNDS = {
    "anthropic": ("max_tokens",),
    "responses": ("max_output_tokens",),
    "chat": ("max_tokens", "max_completion_tokens"),
}
_TOOL_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")  # their `input` is the arguments
_EARLIER_RESULTS = ("web_search_result", "web_fetch_result", "text_result")  # their `url` says where they came from
_URL = re.compile(r"[\0- ]|(?!data:)[a-z][a-z0-9+.\t\r\n-]{0,32}:", re.IGNORECASE)  # a parser drops what leads
_OWN_FILE = re.compile(r"(?:v1(?:alpha|beta)?/)?files/[a-z0-9-]+")
_LONGEST_ID = 256


class ModelCall(NamedTuple):
    """One call to a model."""

    api: Api
    names: tuple[str, ...] = ()  # the model, and then those of its fallbacks and tools
    server_tools: tuple[str, ...] = ()
    is_free: bool = False
    max_output_tokens: int | None = None  # for each choice
    choices: int = 1
    is_stream: bool = False
    is_background: bool = False
    reports_usage: bool = True
    continues: bool = False  # it names earlier input that the provider stores
    text_bytes: int = 0  # of the body, less its attachments
    attachments: int = 0  # images, audio and files, whether sent along or named
    attachment_bytes: int = 0  # of those that are sent along, as they are written
    images: int = 0  # of the attachments, those that are known to be
    previous: str | None = None  # the response that it continues, if that is all the stored input that it names
    tier: str | None = None  # its `speed` or `service_tier`
    is_steering: bool = False  # a WebSocket's message that adds to a running response


def call_of(route: Route, host: str, readings: Iterable[Any], size: int) -> ModelCall:
    """The call in a parsed body. It has the models and tools of all the body's readings. Raises Unreadable."""
    found = _Findings(route, host)
    for body in readings:
        found.attachments = found.attachment_bytes = found.images = 0
        top = found.read(body)
    names = tuple(dict.fromkeys(found.names))
    if len(names) > limits.BATCH_ITEMS or any(len(name) > limits.MODEL_NAME_CHARACTERS for name in names):
        most = f"{limits.BATCH_ITEMS} models, of {limits.MODEL_NAME_CHARACTERS} characters"
        raise Unreadable(f"a call may name at most {most} each")
    tools = sorted(found.tools | {"web_search" for name in names if always_searches(name)})
    if len(tools) > limits.BATCH_ITEMS:
        raise Unreadable(f"a call may have at most {limits.BATCH_ITEMS} kinds of tool")
    settings = _members(top.get("generationconfig") or {}) if route.api == "gemini" else top
    bounds = [
        each[key] for each in paced([settings, *found.fallbacks]) for key in _OUTPUT_BOUNDS if each.get(key) is not None
    ]
    own = [body.get(key) for key in _OWN_BOUNDS.get(route.api, ())]
    own += [settings.get("maxoutputtokens")] * (route.api == "gemini")
    has_bound = any(map(_is_count, own)) and all(map(_is_count, bounds))
    is_stream = route.is_stream or body.get("stream") is True  # only a stream surely ends with its client
    asks_for_usage = _members(top.get("streamoptions") or {}).get("includeusage") is True
    stored = [key for key in _STORED_INPUT if top.get(key) is not None]
    has_only_previous = stored == ["previousresponseid"] and not found.has_reference
    return ModelCall(
        api=route.api,
        names=names,
        server_tools=tuple(tools),
        is_free=route.is_free,
        max_output_tokens=max(bounds) if has_bound else None,
        choices=_choices(settings),
        is_stream=is_stream,
        is_background=top.get("background") not in (None, False),
        reports_usage=route.api != "chat" or not is_stream or asks_for_usage,
        continues=bool(stored) or found.has_reference,
        text_bytes=max(0, size - found.attachment_bytes),
        attachments=found.attachments,
        attachment_bytes=found.attachment_bytes,
        images=found.images,
        previous=_text(top.get("previousresponseid")) if has_only_previous else None,
        tier=_text(top.get("speed")) or _text(top.get("servicetier")),
        is_steering=top.get("type") == "response.steer",
    )


class _Findings:
    """The models, tools and attachments that have been found in a body so far."""

    def __init__(self, route: Route, host: str) -> None:
        self._route = route
        self._own_files = f"https://{host}/"
        self.names = [route.model] if route.model else []
        self.tools: set[str] = set()
        self.fallbacks: list[dict[str, Any]] = []
        self.attachments = self.attachment_bytes = self.images = 0
        self.has_reference = False

    def read(self, body: Any) -> dict[str, Any]:
        """Go through a whole body, and give its members."""
        top = _members(body)
        inner = [*_listed(top.get("generatecontentrequest")), *_listed(top.get("requests"))]
        for each in chain([top], map(_members, inner)):
            self._names_in(each)
            self.tools.update(kind for key, kind in _SWITCHES.items() if each.get(key) not in (None, [], ""))
        if self._route.api == "responses":
            self.tools.update(["stored_prompt"] * (top.get("prompt") is not None))
            self.has_reference = any(map(_is_reference, paced(_listed(top.get("input")))))
        for fallback in paced([*_listed(top.get("fallbacks")), *_listed(top.get("models"))]):
            self.fallbacks.append(_members(fallback) if isinstance(fallback, dict) else {"model": fallback})
            self._name(self.fallbacks[-1].get("model"))
        self._search([top.get("input"), {key: value for key, value in paced(body.items()) if folded(key) != "input"}])
        return top

    def _names_in(self, members: dict[str, Any]) -> None:
        """Note the model of a call or a tool, and the one that draws its SVG."""
        self._name(members.get("model"))
        self._name(_members(members.get("svg") or {}).get("model"))

    def _name(self, name: Any) -> None:
        if not isinstance(name, str | None):
            raise Unreadable("a model's name is not a string")
        if name is not None:
            self.names.append(name.removeprefix("models/") if self._route.model else name)

    def _search(self, pending: list[Any]) -> None:
        """Go through some values and all that is in them. Most of a long prompt's cost is in this loop."""
        while pending:
            level, pending = pending, []
            for values in batches(level):
                keys = set[str]().union(*[value for value in values if type(value) is dict])
                roles = {key: role for key in paced(keys) if len(key) <= LONGEST_WORD and (role := _role(key))}
                pending += self._read_roles(values, roles) if roles else children(values)

    def _read_roles(self, values: Iterable[Any], roles: dict[str, _Role]) -> list[Any]:
        """Note the members of some values whose keys have these roles. Gives what is left to search in the values."""
        plain, rest, has_none = [], [], set(roles).isdisjoint
        for value in values:
            if type(value) is not dict or has_none(value):
                plain.append(value)
                continue
            pause()
            for key, item in paced(value.items()):
                if key not in roles:
                    rest.append(item)
                elif roles[key] != "input" or value.get("type") not in _TOOL_CALLS:
                    rest.append(self._member(roles[key], item, value))
        return rest + children(plain)

    def _member(self, role: _Role, item: Any, holder: dict[str, Any]) -> Any:
        """Note a member whose key has a meaning. Gives what is left to search of it."""
        match role, item:
            case ("skip", _) | (_, None):
                return None
            case "result", dict():
                return {key: value for key, value in paced(item.items()) if key != "response"}
            case "variables", dict():
                return list(item.values())  # their names are the client's, so they have no meaning
            case "tools", _:
                return self._read_tools(item)
            case "mcp", _ if item:
                self.tools.add("mcp")
                return None
            case "url", str() if _type_of(holder) in _EARLIER_RESULTS:
                return None
            case "link", dict() | list():  # as `image_url: {url: ...}`, whatever else stands beside that
                urls = [_members(item).get("url")] if isinstance(item, dict) else item
                return [{"url": url} for url in paced(urls)]
            case "url" | "link", _:
                self._attachment(item, is_url=not (isinstance(item, str) and item[:5].lower() == "data:"))
                self.images += isinstance(item, str) and item.startswith("data:image/")
            case "data", str() if _type_of(holder) not in ("text", "redacted_thinking"):
                self._attachment(item, is_url=False)
                self.images += _is_image(holder)
            case "file", str():
                self._attachment(item, is_url=_URL.match(item) is not None)
            case "uri", _:
                self._attachment("", is_url=not _OWN_FILE.fullmatch((_text(item) or "").removeprefix(self._own_files)))
        return item

    def _attachment(self, content: Any, *, is_url: bool) -> None:
        self.attachments += 1
        if is_url:
            self.tools.add("url")
        elif len(content) > _LONGEST_ID:
            self.attachment_bytes += len(content)

    def _read_tools(self, listed: Any) -> list[Any]:
        rest: list[Any] = []
        for entry in paced(_listed(listed)):
            if not isinstance(entry, dict):
                self.tools.add(unknown(entry if isinstance(entry, str) else "type"))
                continue
            tool = _members(entry)
            for key in _TOOL_LISTS & tool.keys():
                changed = tool.pop(key)
                rest += self._read_tools(changed) if key != "remove" else []
            self.tools.update(kinds_of(tool, entry, by_keys=self._route.api == "gemini"))
            self._names_in(tool)
            rest.append(tool)
        return rest


@lru_cache(4096)
def _role(key: str) -> _Role | None:
    key = folded(key)
    return _ROLES.get(key) or ("link" if key.endswith(("url", "uri", "urls", "uris")) else None)


def _members(value: Any) -> dict[str, Any]:
    """An object by its folded keys."""
    pause()
    if not isinstance(value, dict):
        raise Unreadable("a part of the call is not a JSON object")
    if len(found := {folded(key): item for key, item in paced(value.items())}) != len(value):
        raise Unreadable("the JSON spells one key in several ways")
    return found


def _type_of(value: dict[str, Any]) -> str:
    return word if isinstance(word := _members(value).get("type"), str) else ""


def _listed(value: Any) -> list[Any]:
    """Gemini takes one object for a list of them."""
    return value if isinstance(value, list) else [] if value is None else [value]


def _is_reference(item: Any) -> bool:
    return isinstance(item, dict) and "id" in item and item.get("type") in (None, "item_reference")


def _is_image(holder: dict[str, Any]) -> bool:
    kinds = [kind for key, kind in _members(holder).items() if key in ("mediatype", "mimetype")]
    return bool(kinds) and all(isinstance(kind, str) and kind.startswith("image/") for kind in kinds)


def _text(value: Any) -> str | None:
    return value if isinstance(value, str) else None


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _choices(settings: dict[str, Any]) -> int:
    """How many outputs are generated. The old Completions API makes them for each of a list of prompts."""
    counts = [settings[key] for key in ("n", "bestof", "candidatecount") if settings.get(key) not in (None, 0)]
    counts = [int(count) if isinstance(count, str) and re.fullmatch("[0-9]{1,9}", count) else count for count in counts]
    if not all(map(_is_count, counts)):
        raise Unreadable("the number of choices is not a whole number")
    prompts = sum(isinstance(prompt, str | list) for prompt in paced(_listed(settings.get("prompt"))))
    return int(max(counts, default=1)) * max(prompts, 1)
