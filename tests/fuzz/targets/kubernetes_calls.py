"""A read is the same call in its plain form, and neither changes nor connects. Any request can be refused."""

from urllib.parse import quote

from gatekeeper.policy.inspectors import Body, Unreadable, kubernetes
from gatekeeper.policy.model import Request

WORDS = ["/api/v1", "/apis/apps/v1", "/namespaces/", "/watch", "/proxy", "/exec", "/status", "/finalize", "//", "%2F"]
WORDS += ["?", "&watch=", "false", "fieldSelector=", "metadata.name=", "==", ",", "\\", ";", "%00", "DELETE "]
_READS = ("get", "list", "watch")


def check(data):
    method, _, target = data.decode(errors="replace").partition(" ")
    path, _, query = target.partition("?")
    request, inspector = Request(method, "https", "a.test", 443, target, []), kubernetes.KubernetesInspector()
    try:
        inspector.head(request, method, path)
    except Unreadable:
        return False
    finally:
        assert inspector.refusal(Body(request), "no", "advice").members["message"].isprintable()
    call = kubernetes.read_call(method, path, query)
    if not call.resource or call.verb not in _READS:
        return False
    assert method in ("GET", "HEAD")
    assert call.subresource not in ("exec", "attach", "portforward", "proxy")
    parts = [f"/apis/{call.group}/v1" if call.group else "/api/v1", *["watch"] * (call.verb == "watch")]
    parts += ["namespaces", call.namespace] * bool(call.namespace)
    parts += [call.resource, *filter(None, (call.name, call.subresource))] * (call.verb != "list")
    parts += [call.resource] * (call.verb == "list")
    plain = f"fieldSelector=metadata.name=={quote(call.name, safe='')}" if call.verb == "list" else ""
    assert kubernetes.read_call("GET", "/".join(parts), plain) == call
    return True


def seeds():
    for target in (
        "/api/v1/namespaces/dev/pods/web/log?follow=true",
        "/apis/apps/v1/deployments?watch=1&fieldSelector=metadata.name%3Dweb",
        "/api/v1/watch/namespaces/dev/secrets/db",
        "/api/v1/namespaces/dev/status",
        "/api/v1/namespaces/dev/pods?fieldSelector=a=b,metadata.name==c",
        "/api/v1/namespaces/dev/pods/web/exec?command=id",
        "/api/v1//pods",
        "/version",
    ):
        yield from (f"{method} {target}".encode() for method in ("GET", "DELETE"))
