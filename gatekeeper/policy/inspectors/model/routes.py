"""Which model API a request is for, by the end of its path. So a gateway's host and prefix do not matter."""

import re
from functools import lru_cache
from typing import Literal, NamedTuple
from urllib.parse import unquote_plus

from gatekeeper.policy.inspectors import Unreadable
from gatekeeper.policy.model import Request
from gatekeeper.policy.readings import AmbiguousPath, readings

type Api = Literal["anthropic", "responses", "chat", "gemini", "other"]


class Route(NamedTuple):
    """What a path says of a call."""

    api: Api
    is_free: bool = False  # it only counts tokens, or the like
    model: str | None = None  # if the path names it
    is_stream: bool = False
    takes_forms: bool = False
    is_googles: bool = False


_ENDINGS = {
    "messages": Route("anthropic"),
    "messages/count_tokens": Route("anthropic", is_free=True),
    "responses": Route("responses"),
    "responses/compact": Route("responses"),
    "responses/input_tokens": Route("responses", is_free=True),
    "chat/completions": Route("chat"),
    "completions": Route("chat"),
    "moderations": Route("other", is_free=True),
    **dict.fromkeys(("embeddings", "images/generations", "audio/speech"), Route("other")),
    **dict.fromkeys(("images/edits", "audio/transcriptions", "audio/translations"), Route("other", takes_forms=True)),
}
_GEMINI_METHODS = {
    "generatecontent": Route("gemini"),
    "streamgeneratecontent": Route("gemini", is_stream=True),
    "counttokens": Route("gemini", is_free=True),
    **dict.fromkeys(("embedcontent", "batchembedcontents"), Route("other")),
}
_ANY_CASE = re.IGNORECASE | re.ASCII
_ENDING = re.compile(rf"(?:/deployments/([^/]{{1,256}}))?/({'|'.join(_ENDINGS)})/?\Z", _ANY_CASE)  # Azure's name first
_GEMINI = re.compile(rf"/models/([^/:]{{1,256}}):({'|'.join(_GEMINI_METHODS)})/?\Z", _ANY_CASE)
_CANCEL = re.compile(r"/responses/resp_[\w-]+/cancel\Z")
_READ_AS_JSON = ("", "application/json", "text/plain", "application/x-www-form-urlencoded")  # fetch's and curl's too
# Google's own parameters that leave the body alone, and a gateway's, whose hyphen no field of a call has.
_HARMLESS_PARAMETER = re.compile(
    r"\$?(?:alt|fields|prettyPrint|quotaUser|userProject|\.xgafv|key|api_key|access_token)|[a-zA-Z]+-[a-zA-Z-]+|"
)


def route_of(request: Request) -> Route | None:
    """The API that a server could take the path for, if there is one. Raises Unreadable."""
    return _route_of_any_reading(request.path)


@lru_cache(maxsize=8)  # the rules, the budgets and the meter each ask about one call
def _route_of_any_reading(path: str) -> Route | None:
    try:
        found = {route for reading in readings(path) if (route := _route(reading))}
    except AmbiguousPath as error:
        raise Unreadable(str(error)) from None
    if len(found) > 1:
        raise Unreadable("the path can be read as calls to different models")
    return found.pop() if found else None


def check_googles_head(request: Request) -> None:
    """Google reads a body as protobuf if its Content-Type or `$ct` says so, and can take a call's fields from a query.

    Raises Unreadable unless the JSON is all that there is to the call.
    """
    if request.media_type not in _READ_AS_JSON:
        raise Unreadable("a call to Gemini needs Content-Type: application/json")
    for pair in re.split("[&;]", request.target.partition("?")[2]):
        if not _HARMLESS_PARAMETER.fullmatch(unquote_plus(pair.partition("=")[0])):
            raise Unreadable("the query has a parameter that could change the call to Gemini; put it in the body")


def carries_calls(request: Request) -> bool:
    """Whether it opens a WebSocket whose messages are calls. Raises Unreadable."""
    return request.upgrade is not None and (route := route_of(request)) is not None and route.api == "responses"


def _route(path: str) -> Route | None:
    if match := _GEMINI.search(path):
        return _GEMINI_METHODS[match[2].lower()]._replace(model=match[1], is_googles=True)
    if match := _ENDING.search(path):
        return _ENDINGS[match[2].lower()]._replace(model=match[1])
    return Route("other", is_free=True) if _CANCEL.search(path) else None
