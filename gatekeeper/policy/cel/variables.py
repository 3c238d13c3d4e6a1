"""Every CEL variable: the built-in ones, declared here with their checks, and those of the inspectors.

A subject is a variable's name followed by one of its parts, as in `request.query{}`. See `Variable`.
"""

import re
from contextlib import suppress
from urllib.parse import unquote, urlsplit

import idna

from gatekeeper.policy import logins, marks, ports
from gatekeeper.policy.inspectors.registry import INSPECTED
from gatekeeper.policy.inspectors.variable import Check, Extent, Misspelling, Variable, nearest, no_wildcard, one_of
from gatekeeper.policy.names import is_canonical
from gatekeeper.policy.readings import TARGET_OVERRIDES

EVERYTHING = frozenset({"ALL", "ANY", "EVERY", "EVERYTHING"})

# IANA's registry, then those that caches, Vault, UPnP and Microsoft's servers add.
METHODS = (
    *("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE", "CONNECT", "QUERY", "ACL"),
    *("BASELINE-CONTROL", "BIND", "CHECKIN", "CHECKOUT", "COPY", "LABEL", "LINK", "LOCK", "MERGE", "MKACTIVITY"),
    *("MKCALENDAR", "MKCOL", "MKREDIRECTREF", "MKWORKSPACE", "MOVE", "ORDERPATCH", "PRI", "PROPFIND", "PROPPATCH"),
    *("REBIND", "REPORT", "SEARCH", "UNBIND", "UNCHECKOUT", "UNLINK", "UNLOCK", "UPDATE", "UPDATEREDIRECTREF"),
    *("VERSION-CONTROL", "BAN", "PURGE", "REFRESH", "LIST", "SCAN", "RECOVER", "M-SEARCH", "NOTIFY", "SUBSCRIBE"),
    *("UNSUBSCRIBE", "SOURCE", "DEBUG", "TRACK", "RPC_IN_DATA", "RPC_OUT_DATA"),
)
# These concern one hop, so they are removed before a request is judged.
UNSEEN_HEADERS = frozenset(
    {"connection", "keep-alive", "proxy-connection", "te", "transfer-encoding", "http2-settings"}
    | {"expect", "proxy-authorization", "gatekeeper-grant", *TARGET_OVERRIDES}
)
RANGES = {
    "request.port": range(1, ports.LAST + 1),
    "now.getHours()": range(24),
    "now.getMinutes()": range(60),
    "now.getSeconds()": range(60),
    "now.getDayOfWeek()": range(7),
    "now.getDayOfMonth()": range(31),
    "now.getDate()": range(1, 32),
    "now.getDayOfYear()": range(366),
    "now.getMonth()": range(12),
    "now.getFullYear()": range(1970, 10000),
}

_DASHED_HEADERS = re.compile(r"x_|content_|accept_|if_|user_agent\Z|mcp_")


def misspelling(subject: str, text: str, extent: Extent) -> Misspelling | None:
    """Why a subject is never like this text, if it is not."""
    check = CHECKS.get(subject)
    if check is None or not (text or subject.endswith((".old", ".new"))):
        return None
    return check(text, extent)


def listed_method(text: str) -> str | None:
    """The cause, if an item of `methods` is no method."""
    if text in METHODS:
        return None
    if text in EVERYTHING:
        return f"'{text}' is not an HTTP method; for every method, leave `methods` out"
    meant = _nearest_method(text)
    cure = f"did you mean {meant}?" if meant else "the usual ones are GET, HEAD, POST, PUT, PATCH and DELETE."
    return (
        f"'{text}' is not a known HTTP method; {cure} "
        f'For a server\'s own method, write `when: request.method.matches("^{text}$")`'
    )


def _nearest_method(text: str) -> str | None:
    return nearest(text.upper(), METHODS[:7], 0.6) or nearest(text.upper(), METHODS, 0.75)


def _method(text: str, extent: Extent) -> Misspelling | None:
    if text != text.upper():
        return Misspelling("a method is in upper case", text.upper())
    if not re.fullmatch(r"[A-Z_-]+", text):
        return Misspelling('a method is one word; for several, write `in ["PUT", "POST"]`')
    if extent != "whole" or text in METHODS:
        return None
    return Misspelling(f'that is no known method (for a server\'s own, use matches("^{text}$"))', _nearest_method(text))


def _host(text: str, extent: Extent) -> Misspelling | None:
    name = text.rpartition("://")[2].partition("/")[0].lower()
    name = (
        re.sub(r"\A\[(.*)\](?::[0-9]+)?\Z|\A([^:]*):[0-9]+\Z", r"\1\2", name)
        if extent == "whole" or "." in name
        else name
    )
    name = name.removesuffix(".") if extent in ("whole", "end") else name
    if not name.isascii():
        with suppress(idna.IDNAError):
            name = "." * name.startswith(".") + idna.encode(name.removeprefix("."), uts46=True).decode()
    is_valid = is_canonical(name) if extent == "whole" else re.fullmatch(r"[a-z0-9_.:-]+", name)
    if name == text and is_valid:
        return None
    fact = "a host is in lower case and ASCII, with no scheme, port, path or final dot"
    return no_wildcard(text, extent) or Misspelling(fact, name if is_valid else None)


def _path(text: str, extent: Extent) -> Misspelling | None:
    if (text, extent) == ("*", "whole"):  # OPTIONS *
        return None
    if "?" in text or "#" in text:
        return Misspelling("a path has no query or fragment; test `request.query`")
    if extent in ("part", "end") and re.fullmatch(r"&?[\w.-]+=[^/]*", text):
        return Misspelling('a path has no query; test `request.query`, or put "/" before the name of a segment')
    if extent in ("whole", "start") and not text.startswith("/"):
        with suppress(ValueError):
            meant = urlsplit(text).path or "/" if "://" in text else f"/{text.removeprefix('^').lstrip('/ ')}"
            return Misspelling("a path starts with a slash, and has no scheme or host", meant)
    if re.search(r"\{[\w,-]+\}|\$\{", text):
        return Misspelling("braces have no special meaning here; use `paths`, or matches()")
    return no_wildcard(text, extent)


def _header_name(text: str, extent: Extent) -> Misspelling | None:
    if not re.fullmatch(r"[a-z0-9!#$%&'+.^_`|~-]+", text):
        name = "host" if text == ":authority" else text.lower().strip(" :").partition(":")[0]
        return no_wildcard(text, extent) or Misspelling("a header's name is one word in lower case", name)
    if extent in ("whole", "start") and _DASHED_HEADERS.match(text):
        return Misspelling('a header\'s name keeps its dashes, as in request.headers["x-a"]', text.replace("_", "-"))
    if extent == "whole" and text in UNSEEN_HEADERS:
        return Misspelling("that header concerns one hop, and is removed before the rules apply")
    return None


def _query_name(text: str, extent: Extent) -> Misspelling | None:
    if text.startswith(("?", "&")) or "=" in text:
        return Misspelling("a key of the query is a parameter's name alone", text.lstrip("?&").partition("=")[0])
    return _decoded(text, extent) or no_wildcard(text, extent)


def _decoded(text: str, extent: Extent) -> Misspelling | None:
    return Misspelling("the query is already decoded", unquote(text)) if unquote(text) != text else None


def _label_name(text: str, extent: Extent) -> Misspelling | None:
    return Misspelling("a key is the label's name alone", text.partition("=")[0]) if "=" in text else None


def _mark(text: str, extent: Extent) -> Misspelling | None:
    if marks.is_name(text if extent == "whole" else f"a{text}a"):
        return None
    fact = "a mark is lower-case letters and digits, with any _ . - between them"
    return no_wildcard(text, extent) or Misspelling(fact, text.lower() if marks.is_name(text.lower()) else None)


def _sandbox_id(text: str, extent: Extent) -> Misspelling | None:
    if re.fullmatch(r"[0-9a-f]{16}" if extent == "whole" else r"[0-9a-f]+", text):
        return None
    return Misspelling("an id is 16 random digits in hex; to pick out sandboxes, give them a label")


_SCHEMES = ("http", "https")
_MULTIMAP = "map<string, list<string>>"

# Declared by dotted name, so that CEL's checker catches a misspelt field.
VARIABLES = {
    "request.method": Variable("string", checks={"": _method}, is_open_ended=True),
    "request.scheme": Variable(
        "string", checks={"": one_of(_SCHEMES, {"ws": "http", "wss": "https"})}, choices={"": _SCHEMES}
    ),
    "request.host": Variable("string", checks={"": _host}),
    "request.port": Variable("int"),
    "request.path": Variable("string", checks={"": _path}, folds_case=True),
    "request.query": Variable(_MULTIMAP, checks={"{}": _query_name, "[][]": _decoded}),
    "request.headers": Variable(_MULTIMAP, checks={"{}": _header_name}, choices={".upgrade[]": ("websocket",)}),
    **INSPECTED,
    **logins.VARIABLES,
    "sandbox.id": Variable("string", checks={"": _sandbox_id}),
    "sandbox.user": Variable("string", checks={"": no_wildcard}),
    "sandbox.principal": Variable("string", checks={"": no_wildcard}),
    "sandbox.labels": Variable("map<string, string>", checks={"{}": _label_name, "[]": no_wildcard}),
    marks.VARIABLE: Variable("list<string>", checks={"[]": _mark}),
    "sandbox.pod.namespace": Variable("string", checks={"": no_wildcard}),
    "sandbox.pod.name": Variable("string", checks={"": no_wildcard}),
    "sandbox.pod.service_account": Variable("string", checks={"": no_wildcard}),
    "now": Variable("timestamp"),
}

CHOICES = {name + part: listed for name, variable in VARIABLES.items() for part, listed in variable.choices.items()}
CHECKS: dict[str, Check] = {
    **{subject: one_of(listed) for subject, listed in CHOICES.items()},
    **{name + part: check for name, variable in VARIABLES.items() for part, check in variable.checks.items()},
}
MAPS = frozenset(
    name + part
    for name, variable in VARIABLES.items()
    for start, part in (("map<", ""), ("list<map<", "[]"))
    if variable.type.startswith(start)
)


def variable_of(subject: str) -> Variable | None:
    return VARIABLES.get(re.split(r"\[|\{", subject)[0])
