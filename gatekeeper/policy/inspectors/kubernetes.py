"""Requests to a Kubernetes API server, read as its `RequestInfoFactory` reads them.

The verb differs from the server's in one way, so that `get` is always a read. `exec`, `attach` and `portforward` are
`create` over WebSocket as they are over SPDY, and whatever goes through a `proxy` subresource is `proxy`.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import ClassVar, NamedTuple
from urllib.parse import parse_qs, unquote, urlencode

from gatekeeper.core import limits
from gatekeeper.policy.inspectors import Body, Facts, Inspector, Item, Refusal, Unreadable
from gatekeeper.policy.inspectors.kubernetes_objects import is_token_secret, name_in
from gatekeeper.policy.inspectors.variable import Extent, Misspelling, Variable, no_wildcard, one_of
from gatekeeper.policy.model import Headers, Request

SPDY = "spdy/3.1"
SENSITIVE = ("secrets", "serviceaccounts", "roles", "rolebindings")  # changing one gives access to more

_VERBS = {"GET": "get", "HEAD": "get", "POST": "create", "PUT": "update", "PATCH": "patch", "DELETE": "delete"}
_OTHER_VERBS = ("list", "watch", "deletecollection", "proxy", "post", "put", "head", "options")
_STREAMS = ("exec", "attach", "portforward")
_STREAM_PATH = re.compile(rf"/api/v1/namespaces/[^/?]+/pods/[^/?]+/(?:{'|'.join(_STREAMS)})(?:\?|\Z)")
_DROPPED_BY_GO = re.compile(r";|%(?![0-9a-fA-F]{2})")  # net/url leaves out a parameter that has one of these
_NAME_TERM = re.compile(r"metadata\.name==?(.*)", re.DOTALL)
_OF_BODY = {"kubernetes.is_token_secret": is_token_secret, "kubernetes.body_name": name_in}

# What kubectl takes in place of a resource's name, and the API does not.
_SHORT_NAMES = {
    "cm": "configmaps",
    "cj": "cronjobs",
    "crd": "customresourcedefinitions",
    "crds": "customresourcedefinitions",
    "deploy": "deployments",
    "ds": "daemonsets",
    "ep": "endpoints",
    "ev": "events",
    "hpa": "horizontalpodautoscalers",
    "ing": "ingresses",
    "netpol": "networkpolicies",
    "no": "nodes",
    "ns": "namespaces",
    "pdb": "poddisruptionbudgets",
    "po": "pods",
    "pv": "persistentvolumes",
    "pvc": "persistentvolumeclaims",
    "quota": "resourcequotas",
    "rs": "replicasets",
    "sa": "serviceaccounts",
    "sc": "storageclasses",
    "sts": "statefulsets",
    "svc": "services",
}
_COMMON = {*_SHORT_NAMES.values(), "secrets", "jobs", "roles", "rolebindings", "clusterroles", "clusterrolebindings"}
_SUBRESOURCES = {"logs": "log", "port-forward": "portforward", "tokens": "token", "evictions": "eviction"}


class Call(NamedTuple):
    """What a request asks of the API. Outside its resources, as in discovery, there is only a verb: the method."""

    verb: str
    group: str = ""
    resource: str = ""
    subresource: str = ""
    namespace: str = ""
    name: str = ""


def opens_stream(target: str) -> bool:
    """Whether a request's target is one for which clients switch to SPDY."""
    return _STREAM_PATH.match(target) is not None


def read_call(method: str, path: str, query: str) -> Call:
    """The call for a path that is already decoded. Raises Unreadable."""
    prefix, *parts = path.strip("/").split("/")
    before_resource = {"api": 1, "apis": 2}.get(prefix)  # the version, after any group
    if before_resource is None or len(parts) <= before_resource:
        return Call(method.lower())
    if "" in parts:
        raise Unreadable("the path has an empty segment")
    if method not in _VERBS:
        raise Unreadable("the Kubernetes API has no such method")
    group, parts, verb = parts[0] if prefix == "apis" else "", parts[before_resource:], _VERBS[method]
    if parts[0] in ("watch", "proxy"):
        if len(parts) == 1 or (parts[0] == "watch" and verb != "get"):
            raise Unreadable("the path starts a watch or a proxy that the Kubernetes API does not have")
        verb, *parts = parts
    namespace = parts[1] if parts[0] == "namespaces" and len(parts) > 1 else ""
    if namespace and len(parts) > 2 and parts[2] not in ("status", "finalize"):
        parts = parts[2:]
    resource, name, subresource = [*parts[: 2 if verb == "proxy" else 3], "", ""][:3]
    if subresource == "proxy":
        verb = "proxy"
    elif subresource in _STREAMS:
        verb = "create"
    elif not name and verb == "get":
        verb, name = _of_collection(query)
    elif not name and verb == "delete":
        verb = "deletecollection"
    return Call(verb, group, resource, subresource, namespace, name)


def _of_collection(query: str) -> tuple[str, str]:
    """The verb for reading a collection, and the one name to which a field selector narrows it, if any."""
    if _DROPPED_BY_GO.search(query):
        raise Unreadable("the query has a ';' or a '%' that is not percent-encoded")
    if query.count("&") >= limits.KUBE_QUERY_PARAMETERS:  # past 10,000, net/url drops them all, selectors too
        raise Unreadable(f"the query has more than {limits.KUBE_QUERY_PARAMETERS} parameters")
    parameters = parse_qs(query, keep_blank_values=True)
    if any(len(parameters.get(key, ())) > 1 for key in ("watch", "fieldSelector", "labelSelector")):
        raise Unreadable("the query repeats `watch` or a selector")
    verb = "list" if parameters.get("watch", ["0"])[0].lower() in ("0", "false") else "watch"
    selector = parameters.get("fieldSelector", [""])[0]
    names = {term[1] for text in selector.split(",") if (term := _NAME_TERM.fullmatch(text))}
    if len(names) > 1 or (names and "\\" in selector):
        raise Unreadable("the field selector has several names, or a name and an escape")
    name = "".join(names)
    if "\0" in name:  # CEL would cut it there
        raise Unreadable("the field selector has an encoded NUL")
    return verb, "" if name in (".", "..") or "/" in name or "%" in name else name


def check_resource(text: str, extent: Extent) -> Misspelling | None:
    name = re.split("[./]", text.lower())[0]
    if extent == "whole":
        plurals = (name + "s", name + "es", name.removesuffix("y") + "ies")
        name = _SHORT_NAMES.get(name) or next((plural for plural in plurals if plural in _COMMON), name)
    if name != text:
        return Misspelling("a resource is plural and in lower case, with no group or subresource", name or None)
    return no_wildcard(text, extent)


def _check_subresource(text: str, extent: Extent) -> Misspelling | None:
    name = text.lower().rpartition("/")[2]
    if (name := _SUBRESOURCES.get(name, name)) != text:
        return Misspelling("a subresource is spelt as in the API's path, without its resource", name or None)
    return no_wildcard(text, extent)


def _check_group(text: str, extent: Extent) -> Misspelling | None:
    if extent == "whole" and text in ("core", "v1"):
        return Misspelling('the core group is ""')
    if (name := text.lower().partition("/")[0]) != text:
        return Misspelling("a group is in lower case, with no version", name or None)
    return no_wildcard(text, extent)


def _check_namespace(text: str, extent: Extent) -> Misspelling | None:
    if text != text.lower():
        return Misspelling("a namespace is in lower case", text.lower())
    return no_wildcard(text, extent)


class KubernetesInspector(Inspector):
    """Gives the call as `kubernetes.verb` and the like, and refuses with a `Status`."""

    name = "kubernetes"
    variables: ClassVar[Mapping[str, Variable]] = {
        "kubernetes.verb": Variable(
            "string",
            checks={"": one_of((*dict.fromkeys(_VERBS.values()), *_OTHER_VERBS), {"apply": "patch", "exec": "create"})},
        ),
        "kubernetes.group": Variable("string", checks={"": _check_group}),
        "kubernetes.resource": Variable("string", checks={"": check_resource}, is_open_ended=True),
        "kubernetes.subresource": Variable("string", checks={"": _check_subresource}, is_open_ended=True),
        "kubernetes.namespace": Variable("string", checks={"": _check_namespace}),
        "kubernetes.name": Variable("string", checks={"": no_wildcard}),
        "kubernetes.impersonates": Variable("bool"),
        "kubernetes.is_token_secret": Variable("bool", "body"),
        "kubernetes.body_name": Variable("string", "body", checks={"": no_wildcard}),
    }

    _request: Request | None = None  # once a rule has taken it for one to this API

    def head(self, request: Request, method: str, path: str) -> Facts:
        self._request = request
        call = read_call(method, path, request.target.partition("?")[2])
        found = {**call._asdict(), "impersonates": _impersonates(request)}
        return {f"kubernetes.{field}": value for field, value in found.items()}

    def items(self, body: Body, reads: frozenset[str]) -> list[list[Item]]:
        return [[Item("", {name: read(body) for name, read in _OF_BODY.items() if name in reads})]]

    def record(self) -> Mapping[str, dict[str, str]]:
        if (request := self._request) is not None:
            with suppress(Unreadable):
                call = read_call(request.method, unquote(request.path), request.target.partition("?")[2])
                found = {**call._asdict(), "impersonates": "true" * _impersonates(request)}
                return {"kubernetes": {field: value for field, value in found.items() if value}}
        return {}

    def advice(self) -> str | None:
        return advice_for(self.record().get("kubernetes", {}))

    def refusal(self, body: Body, reason: str, advice: str) -> Refusal | None:
        if self._request is None:
            return None
        call = self.record().get("kubernetes", {})
        what = f" ({describe(call)})" if "resource" in call else ""
        return Refusal(members=self.failure(403, f"{reason}{what}. {advice}"))

    def failure(self, status: int, message: str) -> Mapping[str, object]:
        if self._request is None:
            return {}
        head = {"kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure"}
        return {**head, "message": message, "reason": HTTPStatus(status).phrase.replace(" ", ""), "code": status}


def describe(call: Mapping[str, str]) -> str:
    """A call as a record has it, in words: `create pods/exec web in dev`."""
    resource = "/".join(filter(None, (call.get("resource"), call.get("subresource"))))
    where = f"in {call['namespace']}" if "namespace" in call else "across the cluster"
    return ascii(" ".join(filter(None, (call.get("verb"), resource, call.get("name"), where))))[1:-1]


def headers_for(call: Mapping[str, str]) -> Headers:
    """Headers with which a recorded request is the same call again."""
    return [(b"Impersonate-User", b"someone")] if "impersonates" in call else []


def query_for(call: Mapping[str, str]) -> str:
    """A query with which a recorded path is the same call again."""
    if call.get("verb") not in ("list", "watch"):
        return ""
    parameters = {"watch": "true"} if call["verb"] == "watch" else {}
    parameters |= {"fieldSelector": f"metadata.name={call['name']}"} if "name" in call else {}
    return f"?{urlencode(parameters)}" if parameters else ""


def advice_for(call: Mapping[str, str]) -> str:
    """What would allow a call, as a record has it, that no rule matches."""
    verb, resource, subresource = (call.get(key, "") for key in ("verb", "resource", "subresource"))
    is_read, parameter = verb in ("get", "list", "watch"), None
    if subresource in ("exec", "attach", "ephemeralcontainers", "portforward"):
        parameter = "`port_forward`" if subresource == "portforward" else "`exec`"
    elif resource == "secrets":
        parameter = "`secrets` or `helm`" if is_read else "`write_sensitive`, `helm` or `ask`"
    elif resource and is_read:
        parameter = "`namespaces`" if "namespace" in call else "`cluster_resources`"
    elif "namespace" in call and verb != "proxy" and resource != "namespaces":
        parameter = "`write_sensitive` or `ask`" if resource in SENSITIVE else "`write` or `ask`"
    if parameter is None:
        return "No parameter of the kubernetes preset allows that; it needs a rule of its own."
    where = ", and the namespace among its `namespaces`" * ("namespace" in call and parameter != "`namespaces`")
    return f"The kubernetes preset allows that with its parameter {parameter}{where}."


def _impersonates(request: Request) -> bool:
    """A server believes X-Remote-User from a client whose certificate it takes for a front proxy's."""
    return any(
        name.lower().replace(b"_", b"-").startswith((b"impersonate-", b"x-remote-")) for name, _ in request.headers
    )
