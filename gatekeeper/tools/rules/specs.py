"""From what a person writes, in a test file or on the command line, to a probe."""

import json
import re
from datetime import UTC, datetime
from ipaddress import ip_address
from typing import Annotated, Any
from urllib.parse import quote, unquote, urlencode

import yaml
from msgspec import Struct, field

from gatekeeper.http.agreement import agreed_request
from gatekeeper.http.exchange import Origin
from gatekeeper.http.http1 import heads
from gatekeeper.policy import logins, marks, rule_values, schema, values
from gatekeeper.policy.inspectors import git
from gatekeeper.policy.model import DEFAULT_PORTS, Identity, Pod, Refused, Request, Scheme, Verdict
from gatekeeper.policy.names import is_address, join_authority, split_authority
from gatekeeper.policy.patterns.hosts import canonical_pattern
from gatekeeper.tools.rules.simulator import Probe

_URL = re.compile(r"(https?|wss?)://([^/?#]+)([^#]*)(?:#.*)?", re.IGNORECASE)
_POSTGRES_URL = re.compile(r"postgres(?:ql)?://([^:@/]+)(?::[^@/]*)?@([^/?#]+)(?:/([^?#]*))?", re.IGNORECASE)
_JSON_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,99})(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_JSON_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_MOST_JSON_VALUES = 200_000  # aliases can multiply a small file
_BODY_KEYS = ("json", "body", "graphql", "mcp", "push")


class BadSpec(ValueError):
    """A crossing is described wrongly. `key` says where."""

    def __init__(self, key: str, cause: str) -> None:
        super().__init__(cause)
        self.key = key


def moment(text: str) -> float:
    """A date or a time, in seconds. A date alone is its noon, in UTC."""
    is_date = re.fullmatch(r"[0-9]{4}-[0-9]{2}-[0-9]{2}", text)
    return datetime.fromisoformat(rule_values.expiry(text)).astimezone(UTC).timestamp() - (43199 if is_date else 0)


class McpCall(Struct, frozen=True):
    """The `mcp` key of a test."""

    method: str = "tools/call"
    tool: str | None = None
    arguments: yaml.Node | None = None


class CrossingSpec(Struct, frozen=True, kw_only=True):
    """A crossing as a test file or `rules explain` describes it."""

    request: str | None = None
    connect: str | None = None
    resolve: str | None = None
    tls: bool | None = None
    address: str | None = None
    headers: dict[Annotated[str, values.header_name], tuple[str, ...]] = field(default_factory=dict)
    json: yaml.Node | None = None
    body: str | bytes | None = None
    graphql: str | None = None
    variables: yaml.Node | None = None
    mcp: McpCall | None = None
    push: tuple[str, ...] | None = None
    options: tuple[str, ...] = ()
    age: schema.Duration | None = None
    labels: dict[schema.Name, schema.Text] = field(default_factory=dict)
    marks: schema.Marks = ()
    user: schema.Text | None = None
    pod: Pod | None = None
    principal: schema.Text | None = None
    now: Annotated[float, moment] | None = None

    @property
    def title(self) -> str:
        return self.request or (f"connect {self.connect}" if self.connect else f"resolve {self.resolve}")


def probe_of(spec: CrossingSpec, now: float) -> Probe:
    """The probe that a spec describes. Raises BadSpec."""
    kinds = [key for key in ("request", "connect", "resolve") if getattr(spec, key) is not None]
    if len(kinds) != 1:
        raise BadSpec(kinds[-1] if kinds else "request", "give exactly one of `request`, `connect` and `resolve`")
    for key, owner in (*((key, "request") for key in ("headers", "age", *_BODY_KEYS)), ("tls", "connect")):
        if getattr(spec, key) not in (None, {}) and owner not in kinds:
            raise BadSpec(key, f"applies only beside `{owner}`")
    for key, owner in (("options", "push"), ("variables", "graphql")):
        if getattr(spec, key) and getattr(spec, owner) is None:
            raise BadSpec(key, f"applies only beside `{owner}`")
    try:
        address = None if spec.address is None else str(ip_address(spec.address))
    except ValueError:
        raise BadSpec("address", f"'{spec.address}' is not an address") from None
    if spec.pod and spec.principal:
        raise BadSpec("principal", "a pod's principal comes from its service account")
    user = spec.user or ("root" if spec.pod else "nobody")
    principal = spec.pod.principal if spec.pod else spec.principal or user
    sandbox = Identity("review", user, principal, spec.labels, pod=spec.pod, marks=marks.joined(spec.marks))
    probe = Probe(sandbox, now if spec.now is None else spec.now, "", address=address, age=spec.age)
    body, media_type = _body(spec)
    try:
        if spec.request is not None:
            request, refused = _request(spec, body, media_type)
            return probe._replace(
                host=request.host, port=request.port, request=request, body=body, disagreement=refused
            )
        if "://" in (spec.connect or ""):
            return _with_login(probe, spec.connect or "")
        host, port = _authority(spec.connect or spec.resolve or "")
        if spec.connect is not None and port is None:
            raise ValueError(f"give the port too, as in {join_authority(host, 22)}")
        if spec.resolve is not None and (port is not None or is_address(host)):
            raise ValueError("give a name alone")
    except ValueError as error:
        raise BadSpec(kinds[0], str(error)) from None
    return probe._replace(host=host, port=port, tls=port == 443 if spec.tls is None else spec.tls)


def _with_login(probe: Probe, text: str) -> Probe:
    if (url := _POSTGRES_URL.fullmatch(text)) is None:
        raise ValueError("expected HOST:PORT, or postgres://ROLE@HOST[:PORT]/DATABASE with no parameters")
    login, (host, port) = logins.Login(unquote(url[3] or url[1]), unquote(url[1])), _authority(url[2])
    for what, name in (("role", login.user), ("database", login.database)):
        if problem := logins.name_problem(name):
            raise ValueError(f"the {what} {problem}")
    return probe._replace(host=host, port=port or logins.PORTS[0], login=login)


def _authority(text: str) -> tuple[str, int | None]:
    try:
        if not text.isascii():
            name, colon, port = text.partition(":")
            text = canonical_pattern(name) + colon + port
        return split_authority(text)
    except ValueError as error:
        raise ValueError(f"'{text}' is not a host: {error}") from None


def _request(spec: CrossingSpec, body: bytes, media_type: str | None) -> tuple[Request, Verdict | None]:
    """The request that a spec describes, and the refusal that its head alone would get."""
    words = (spec.request or "").split()
    if len(words) != 2 or (url := _URL.fullmatch(words[1])) is None:
        raise ValueError("expected a method and a URL, as in GET https://api.forge.test/user")
    method, spelt = values.method(words[0]), url[1].lower()
    scheme: Scheme = "https" if spelt in ("https", "wss") else "http"
    host, port = _authority(url[2])
    target = quote(url[3] if url[3].startswith("/") else f"/{url[3]}", safe=bytes(range(0x21, 0x7F)))
    fields: dict[str, tuple[str, ...]] = {"host": (join_authority(host, port),)}
    if spec.graphql is not None and method == "GET":
        message = {"query": spec.graphql, "variables": json.dumps(_json(spec.variables, "variables"))}
        target += ("&" if "?" in target else "?") + urlencode(message)
    if body:
        fields["content-length"] = (str(len(body)),)
    if media_type:
        fields["content-type"] = (media_type,)
    if spelt.startswith("ws"):
        fields["upgrade"] = ("websocket",)
    fields |= spec.headers
    if "upgrade" in fields:
        fields.setdefault("connection", ("upgrade",))
    lines = [f"{name}: {value}" for name, found in fields.items() for value in found]
    if any("\r" in line or "\n" in line for line in lines):
        raise ValueError("a header's value has a line break")
    head, _ = heads.parse_request("\r\n".join([f"{method} {target} HTTP/1.1", *lines, "", ""]).encode())
    origin = Origin(scheme, host, port or DEFAULT_PORTS[scheme])
    try:
        return agreed_request(head, origin), None
    except Refused as refused:
        return Request(method, scheme, host, origin.port, target, head.headers), refused.verdict


def _body(spec: CrossingSpec) -> tuple[bytes, str | None]:
    given = [key for key in _BODY_KEYS if getattr(spec, key) is not None]
    if len(given) > 1:
        raise BadSpec(given[1], f"a request has one body, and `{given[0]}` already gives it")
    method, _, url = " ".join((spec.request or "").split()).partition(" ")
    message: Any
    if spec.push is not None:
        if method.upper() != "POST" or not url.endswith(f"/{git.PUSH}"):
            raise BadSpec("push", f"a push is POST https://HOST/REPO.git/{git.PUSH}")
        return git.push_body(spec.push, spec.options), git.PUSH_REQUEST
    if spec.json is not None:
        message = _json(spec.json, "json")
    elif spec.graphql is not None and method.upper() != "GET":
        message = {"query": spec.graphql, "variables": _json(spec.variables, "variables")}
    elif (call := spec.mcp) is not None:
        if call.tool is None and call.method == "tools/call":
            raise BadSpec("mcp", "give the `tool`, or another `method`")
        params = {"name": call.tool, "arguments": _json(call.arguments, "mcp") or {}} if call.tool else {}
        message = {"jsonrpc": "2.0", "id": 1, "method": call.method, "params": params}
    else:
        return spec.body.encode() if isinstance(spec.body, str) else spec.body or b"", None
    return json.dumps(message).encode(), "application/json"


def _json(root: yaml.Node | None, key: str) -> Any:
    """A YAML node as JSON. Only JSON's spellings are numbers and booleans, so `no` and `2027-01-15` stay text."""
    allowance = iter(range(_MOST_JSON_VALUES))

    def value(node: yaml.Node, depth: int) -> Any:
        if next(allowance, None) is None or depth > 64:
            raise BadSpec(key, "is too large, or contains itself")
        if isinstance(node, yaml.SequenceNode):
            return [value(child, depth + 1) for child in node.value]
        if isinstance(node, yaml.MappingNode):
            names = {name.value for name, _ in node.value if isinstance(name, yaml.ScalarNode)}
            if len(names) != len(node.value):
                raise BadSpec(key, "repeats a key, or has one that is not text; `body` can send that")
            return {name.value: value(child, depth + 1) for name, child in node.value}
        if getattr(node, "style", None):
            return node.value
        is_number = _JSON_NUMBER.fullmatch(node.value)
        return json.loads(node.value) if is_number else _JSON_WORDS.get(node.value.lower(), node.value)

    return None if root is None else value(root, 0)
