"""How a request to the Kubernetes API is read. tests/kubernetes/cluster holds the same reading to a real server's."""

from functools import partial

import pytest

from gatekeeper.policy.inspectors import Body, Unreadable
from gatekeeper.policy.inspectors.kubernetes import KubernetesInspector, check_resource, read_call
from gatekeeper.policy.model import Request

DEV = "/api/v1/namespaces/dev"
JSON, PROTOBUF = b"application/json", b"application/vnd.kubernetes.protobuf"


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
        pytest.param(f"GET {DEV}/secrets?fieldSelector=metadata.name=a{'&' * 10_000}", id="more than Go reads"),
    ],
)
def test_what_the_server_could_read_otherwise_is_refused(line):
    with pytest.raises(Unreadable):
        call(line)


def of_body(variable, kind, data):
    request = Request("POST", "https", "a.test", 443, f"{DEV}/secrets", [(b"Content-Type", kind)])
    [[item]] = KubernetesInspector().items(Body(request, data), frozenset({f"kubernetes.{variable}"}))
    return item.facts[f"kubernetes.{variable}"]


def test_a_token_secret_is_found_however_its_type_is_written():
    is_token = partial(of_body, "is_token_secret")
    assert is_token(JSON, rb'{"typ\u0065": "kubernetes.io\/service-account-token"}')
    assert is_token(PROTOBUF, b"k8s\0\x1a#kubernetes.io/service-account-token")
    assert is_token(PROTOBUF, b"k8s\0\x1a\x1dbootstrap.kubernetes.io/token")
    assert not is_token(JSON, b'{"type": "Opaque"}')
    assert not is_token(JSON, b'{"type": []}')
    for data in (b'type: "kubernetes.io\\x2fservice-account-token"', b'{"<<": {"type": "a"}}'):
        with pytest.raises(Unreadable):
            is_token(b"application/yaml", data)


def field(key, content):
    return key + bytes([len(content)]) + content


def secret(*metadata):
    return b"k8s\0" + field(b"\x12", b"".join(field(b"\n", each) for each in metadata))


def test_a_name_is_read_from_a_body_unless_the_server_could_find_another():
    name_in, web, other = partial(of_body, "body_name"), field(b"\n", b"web"), field(b"\n", b"other")
    assert name_in(PROTOBUF, secret(web + b"\x38\x00")) == name_in(JSON, b'{"metadata": {"name": "web"}}') == "web"
    assert name_in(PROTOBUF, secret(field(b"\x12", b"web-"))) == name_in(JSON, b"[]") == name_in(JSON, b"") == ""
    cut_to_a_name = field(b"\x8a\x80\x80\x80\x80\x01", b"other")
    for data in (secret(web + other), secret(web, other), secret(web + cut_to_a_name), secret(web)[:-1], web):
        with pytest.raises(Unreadable):
            name_in(PROTOBUF, data)
    with pytest.raises(Unreadable):
        name_in(b"application/yaml", b'{"metadata": {"name": "web", "<<": {"name": "other"}}}')


def test_kubectls_other_names_for_a_resource_are_corrected():
    for text in ("deploy", "Deployment", "deployment", "deployments.apps", "deployments/scale"):
        assert check_resource(text, "whole").meant == "deployments"
    assert [check_resource(text, "whole") for text in ("deployments", "endpoints", "widgets")] == [None] * 3
