"""How a request to the Kubernetes API is read. tests/kubernetes/cluster holds the same reading to a real server's."""

import pytest

from gatekeeper.policy.inspectors import Body, Unreadable
from gatekeeper.policy.inspectors.kubernetes import KubernetesInspector, check_resource, read_call
from gatekeeper.policy.model import Request

DEV = "/api/v1/namespaces/dev"


def call(line):
    method, target = line.split()
    path, _, query = target.partition("?")
    return "|".join(read_call(method, path, query))


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("POST /apis/apps/v1", "post|||||"),
        ("GET /apis/apps/v1/deployments", "list|apps|deployments|||"),
        (f"GET {DEV}/pods?watch=no&fieldSelector=a=b,metadata.name%3D%3Dweb", "watch||pods||dev|web"),
        (f"GET {DEV}/pods?watch=False&fieldSelector=metadata.name!=web", "list||pods||dev|"),
        (f"DELETE {DEV}/pods?fieldSelector=metadata.name=web", "deletecollection||pods||dev|"),
        (f"PUT {DEV}/finalize", "update||namespaces|finalize|dev|dev"),
        ("GET /api/v1/watch/namespaces/dev/secrets", "watch||secrets||dev|"),
        (f"GET {DEV}/pods/web/exec?command=a;b", "create||pods|exec|dev|web"),
        ("GET /api/v1/nodes/a/proxy/pods", "proxy||nodes|proxy||a"),
    ],
)
def test_a_call_is_read_from_its_method_path_and_query(line, wanted):
    assert call(line) == wanted


@pytest.mark.parametrize(
    "line",
    [
        *("GET /api/v1/namespaces//secrets", "GET /api/v1/watch", "POST /api/v1/watch/pods", f"OPTIONS {DEV}/pods"),
        *(f"GET {DEV}/secrets?fieldSelector=metadata.name=a{rest}" for rest in (";", "%", "%00", "\\,b")),
        f"GET {DEV}/secrets?fieldSelector=metadata.name=a,metadata.name=b",
        f"GET {DEV}/secrets?fieldSelector=&fieldSelector=metadata.name=a",
    ],
)
def test_what_the_server_could_read_otherwise_is_refused(line):
    with pytest.raises(Unreadable):
        call(line)


def test_a_token_secret_is_found_however_its_type_is_written():
    def is_token(kind, data):
        request = Request("POST", "https", "a.test", 443, f"{DEV}/secrets", [(b"Content-Type", kind)])
        [[item]] = KubernetesInspector().items(Body(request, data), frozenset())
        return item.facts["kubernetes.is_token_secret"]

    assert is_token(b"application/json", rb'{"typ\u0065": "kubernetes.io\/service-account-token"}')
    assert is_token(b"application/vnd.kubernetes.protobuf", b"k8s\0\x1a#kubernetes.io/service-account-token")
    assert not is_token(b"application/json", b'{"type": "Opaque"}')
    with pytest.raises(Unreadable):
        is_token(b"application/yaml", b'type: "kubernetes.io\\x2fservice-account-token"')


def test_kubectls_other_names_for_a_resource_are_corrected():
    for text in ("deploy", "Deployment", "deployment", "deployments.apps", "deployments/scale"):
        assert check_resource(text, "whole").meant == "deployments"
    assert [check_resource(text, "whole") for text in ("deployments", "endpoints", "widgets")] == [None] * 3
