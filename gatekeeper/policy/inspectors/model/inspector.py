"""A call to a model as the rules see it."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from gatekeeper.core import limits
from gatekeeper.policy.inspectors import Body, Facts, Inspector, Item, Recorded, Refusal, Unreadable, form, strict_json
from gatekeeper.policy.inspectors.model.reading import ModelCall, call_of
from gatekeeper.policy.inspectors.model.routes import Route, carries_calls, check_googles_head, route_of
from gatekeeper.policy.inspectors.model.tools import CONTAINED, REACHING, UNKNOWN
from gatekeeper.policy.inspectors.variable import Extent, Misspelling, Variable, cel_list, no_wildcard, one_of

OPENS_MODEL_WEBSOCKET = "model.opens_websocket"  # a fact of an upgrade, each of whose messages will get a verdict

_SYNONYMS = {
    **dict.fromkeys(("search", "google_search", "web_search_preview"), "web_search"),
    **dict.fromkeys(("fetch", "url_context"), "web_fetch"),
    **dict.fromkeys(("mcp_servers", "mcp_toolset"), "mcp"),
    **dict.fromkeys(("code_interpreter", "shell"), "code_execution"),
    **dict.fromkeys(("image_url", "file_url"), "url"),
}
_NEVER_A_FILE = re.compile(r"model|n|stream|.*(?:url|uri|_id)s?", re.IGNORECASE)
_check_kind = one_of((*REACHING, *CONTAINED, f"{UNKNOWN}TYPE"), _SYNONYMS)
# For `rules diff`: the member or the tool that gives a body each kind, in any API. The others are a tool of that type.
_SAMPLE_MEMBERS = {"url": ("url", "https://"), "stored_prompt": ("cachedContent", "a")}
_SAMPLE_TOOLS: dict[str, dict[str, Any]] = {
    "cached_search": {"type": "web_search", "external_web_access": False},
    "offline_code": {"type": "programmatic_tool_calling"},
}


def _check_tool(text: str, extent: Extent) -> Misspelling | None:
    if text == "none":  # what the presets compare with while their parameter lists nothing
        return None
    return no_wildcard(text, extent) if text.startswith(UNKNOWN) else _check_kind(text, extent)


def _check_name(text: str, extent: Extent) -> Misspelling | None:
    if text.startswith("models/"):
        return Misspelling("a name has no models/ before it", text.removeprefix("models/") or None)
    return no_wildcard(text, extent)


class ModelInspector(Inspector):
    """Gives an item for each model that a call names. A refusal has the `error` that the providers' clients show."""

    name = "model"
    variables: ClassVar = {
        "model.name": Variable("string", "body", {"": _check_name}, recorded_in="model"),
        "model.server_tools": Variable("list<string>", "body", {"[]": _check_tool}, recorded_in="model"),
    }
    record_fields = ("model", "other_models", "server_tools")
    most_bytes = limits.MODEL_BODY_BYTES
    call: ModelCall | None = None  # once it has been read
    earlier_name: str | None = None  # for a WebSocket's message: the model of the call before it, or ""

    def read(self, body: Body, *, shares_json: bool = False) -> ModelCall | None:
        """The call, or None if the path is of no model API. Raises BodyNeeded or Unreadable."""
        if self.call is None and (route := route_of(body.request)) is not None:
            self.call = body.once(self.name, lambda: self._parsed(route, body, shares_json))
        return self.call

    def items(self, body: Body, reads: frozenset[str]) -> list[list[Item]]:
        call = self.read(body, shares_json=not reads <= self.variables.keys())
        if call is None and body.whole():
            raise Unreadable("its path is of no model API that gatekeeper knows")
        names, tools = (call.names, list(call.server_tools)) if call else ((), [])
        ending = f" with {', '.join(tools)}" if tools else ""
        facts: Facts = {"model.server_tools": tools}
        return [[Item(f"{name}{ending}".strip(), facts | {"model.name": name}) for name in names or ("",)]]

    def of_upgrade(self, body: Body) -> Facts:
        return {OPENS_MODEL_WEBSOCKET: True} if carries_calls(body.request) else {}

    def cost(self, size: int, items: int) -> int:
        return items

    def advice(self) -> str | None:
        kinds = [kind for kind in (self.call.server_tools if self.call else ()) if kind not in CONTAINED]
        if not kinds:
            return None
        return (
            "With that the provider could reach another site. Leave it out, "
            f"or allow it with the model preset's parameter `server_tools: [{', '.join(kinds)}]`."
        )

    def record(self) -> Mapping[str, str | list[str]]:
        if (call := self.call) is None:
            return {}
        others: dict[str, str | list[str]] = {"other_models": [*call.names[1:]], "server_tools": [*call.server_tools]}
        return {"model": call.names[0], **others} if call.names else others

    def refusal(self, body: Body, reason: str, advice: str) -> Refusal | None:
        if self.call is None:
            return None
        error = {"type": "permission_error", "status": "PERMISSION_DENIED", "message": f"{reason}. {advice}"}
        return Refusal(members={"type": "error", "error": error})

    def from_record(self, fields: Mapping[str, Sequence[str]]) -> Recorded | None:
        names, kinds = [*fields["model"], *fields["other_models"]], fields["server_tools"]
        if not (names or kinds):
            return None
        of_tools = [kind for kind in kinds if kind not in _SAMPLE_MEMBERS]
        tools = [_SAMPLE_TOOLS.get(kind, {"type": kind.removeprefix(UNKNOWN)}) for kind in of_tools]
        members = dict(_SAMPLE_MEMBERS[kind] for kind in kinds if kind in _SAMPLE_MEMBERS)
        body = {"model": next(iter(names), None), "fallbacks": names[1:], "tools": tools, **members}
        allowed = f"model.server_tools.all(t, t in {cel_list(kinds)})" if kinds else "size(model.server_tools) == 0"
        condition = f"model.name in {cel_list(sorted(names) or [''])} && {allowed}"
        return Recorded([*names, *kinds], json.dumps(body).encode(), [condition])

    def _parsed(self, route: Route, body: Body, shares_json: bool) -> ModelCall:
        request, data = body.request, body.whole()
        readings: list[Any]
        if route.is_googles:
            check_googles_head(request)
        if not data:
            return ModelCall(route.api, (route.model,) if route.model else (), is_free=True)
        if route.takes_forms and request.media_type.startswith("multipart/"):
            readings = [_of_form(form.text_fields(request, data))]
        else:  # a long prompt's values are kept only if another inspector needs them
            is_shared = shares_json or body.has_parsed(strict_json.JsonInspector.name)
            readings = strict_json.readings_of(body) if is_shared else strict_json.read(body)
        call = call_of(route, request.host, readings, len(data))
        if self.earlier_name is None or call.names:
            return call
        is_upload = all(str(each.get("type")).startswith("content_part_buffer.") for each in readings)
        return call._replace(names=(self.earlier_name,) if self.earlier_name else (), is_free=is_upload)


def _of_form(fields: list[tuple[str, str | None]]) -> dict[str, Any]:
    """A form as if it had been JSON. A field such as `images[][image_url]` counts by the last part of its name."""
    named = [(re.split(r"[\[.]", name.rstrip("[]."))[-1], value) for name, value in fields]
    if any(value is None and _NEVER_A_FILE.fullmatch(name) for name, value in named):  # some servers read it as text
        raise Unreadable("the form sends a model's name, a setting or a URL as a file")
    models = [value for name, value in named if name.lower() == "model"]
    plain = {name: value for name, value in fields if name in ("n", "stream")}
    return {**plain, "models": models, "fields": [{name: value} for name, value in named]}
