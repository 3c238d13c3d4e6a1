"""What a request can have a provider do besides generating text, by kind. Each provider has its own words for these."""

import re
from collections.abc import Mapping
from typing import Any

from gatekeeper.core.pacing import paced

# With these the provider reaches another site, or may, as far as a request shows.
REACHING = ("web_search", "web_fetch", "mcp", "url", "code_execution", "stored_prompt")
CONTAINED = ("cached_search", "offline_code", "file_search", "tool_search", "image_generation", "advisor", "clock")
UNKNOWN = "unknown:"  # followed by the provider's own word

_OWN = None  # the agent runs it
_TYPES: dict[str, str | None] = {
    **dict.fromkeys(("function", "custom", "namespace", "tool_definition", "tool_reference"), _OWN),
    **dict.fromkeys(("bash", "local_shell", "text_editor", "apply_patch", "memory"), _OWN),
    **dict.fromkeys(("computer", "computer_use_preview", "computer_toolset", "browser_toolset"), _OWN),
    **dict.fromkeys(("web_search", "web_search_preview"), "web_search"),
    **dict.fromkeys(("mcp", "mcp_toolset", "mcp_tool_reference", "mcp_toolset_reference"), "mcp"),
    **dict.fromkeys(("code_execution", "code_interpreter", "shell"), "code_execution"),
    **dict.fromkeys(("tool_search", "tool_search_tool_regex", "tool_search_tool_bm25"), "tool_search"),
    **dict.fromkeys(("file_search", "video_read"), "file_search"),
    **dict.fromkeys(("clock", "wait"), "clock"),
    "web_fetch": "web_fetch",
    "programmatic_tool_calling": "offline_code",
    "image_generation": "image_generation",
    "advisor": "advisor",
}
# A tool of Gemini's has no type, but a key for each thing that it offers.
_KEYS: dict[str, str | None] = {
    **dict.fromkeys(("functiondeclarations", "computeruse"), _OWN),
    **dict.fromkeys(("googlesearch", "googlesearchretrieval", "googlemaps", "enterprisewebsearch"), "web_search"),
    "urlcontext": "web_fetch",
    "mcpservers": "mcp",
    "codeexecution": "code_execution",
    "filesearch": "file_search",
}
_DATE = re.compile(r"_(?:[0-9]{8}|[0-9]{4}_[0-9]{2}_[0-9]{2})\Z")
_SEARCHING_MODEL = re.compile(r"(?:\b|_)(?:search|deep-research|sonar)(?:\b|_)|:online\b", re.IGNORECASE)
LONGEST_WORD = 64  # no API has a longer key or type


def kinds_of(tool: Mapping[str, Any], written: Mapping[str, Any], *, by_keys: bool) -> list[str]:
    """The kinds of one entry of `tools`. The agent's own tools have none.

    `tool` is the entry by its folded keys. What makes one harmless counts only as it is `written`.

    With `by_keys` the API is Gemini's. A gateway may take its tools, which have no type or name, through another.
    """
    word = tool.get("type")
    by_keys = by_keys or (word is None and "name" not in tool)
    offered = [key for key, value in paced(tool.items()) if key != "type" and value is not None]
    found = [_KEYS.get(key, unknown(key)) for key in paced(offered) if by_keys or key in _KEYS]
    if word is not None:
        found.append(_kind(word, written) if isinstance(word, str) else unknown("type"))
    return [kind for kind in found if kind is not _OWN]


def always_searches(model: str) -> bool:
    """Whether a model of this name searches the web without being given a tool."""
    return _SEARCHING_MODEL.search(model) is not None


def _kind(word: str, tool: Mapping[str, Any]) -> str | None:
    match _DATE.sub("", word[:LONGEST_WORD]), tool:
        # Anthropic's search has another date, and no such switch. OpenAI's preview ignores it.
        case "web_search", {"external_web_access": False} if word in ("web_search", "web_search_2025_08_26"):
            return "cached_search"
        case "tool_search" | "video_read", {"execution": "client"}:
            return _OWN
        case "shell", {"environment": environment} if _is_just(environment, "type", "local"):
            return _OWN
        case "shell", _ if all(folded(key) != "environment" or tool[key] is None for key in paced(tool)):
            return _OWN
        case ("shell", {"environment": box}) | ("code_interpreter", {"container": box}) if _is_offline(box):
            return "offline_code"
        case name, _:
            return _TYPES.get(name, unknown(word))


def _is_offline(container: Any) -> bool:
    is_new = _is_just(container, "type", "auto") or _is_just(container, "type", "container_auto")
    return is_new and _is_just(container, "network_policy", {"type": "disabled"})


def _is_just(value: Any, key: str, wanted: object) -> bool:
    """Whether an object has a value under a key, and has no other spelling of that key."""
    return (
        isinstance(value, dict) and value.get(key) == wanted and list(map(folded, paced(value))).count(folded(key)) == 1
    )


def folded(key: str) -> str:
    """A key as any server may take it: Go ignores case, and Gemini takes `file_uri` for `fileUri`."""
    return key.casefold().replace("_", "") if len(key) <= LONGEST_WORD else key


def unknown(word: str) -> str:
    return UNKNOWN + word[:LONGEST_WORD]
