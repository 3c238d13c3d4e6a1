"""The `s3` preset's verdicts, held to AWS's own model of the API."""

from urllib.parse import quote
from xml.etree import ElementTree

import botocore.session
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gatekeeper.core.errors import UsageError
from gatekeeper.policy.compiled import Policy
from gatekeeper.policy.inspectors import Unreadable, s3
from gatekeeper.policy.model import Identity, Request
from gatekeeper.policy.sandbox_policy import SandboxPolicy
from gatekeeper.policy.schema import Config
from tests.config.flags import with_presets
from tests.policy.judging import on_request

READS = {"GetObject", "HeadObject", "HeadBucket", "GetBucketLocation", "ListObjects", "ListObjectsV2"}
WRITES = {"PutObject", "CopyObject", "DeleteObject", "DeleteObjects", "UploadPart", "UploadPartCopy", "ListParts"}
WRITES |= {"CreateMultipartUpload", "CompleteMultipartUpload", "AbortMultipartUpload", "GetObjectTagging"}


def preset(parameters):
    return with_presets(Config(), uses=[f"s3:{parameters}"])


def policy(parameters="prefix=work,access=write", where="hosts"):
    return SandboxPolicy(Policy(preset(f"bucket=data,{where}=a.test,{parameters}")), Identity("box", "ada", "ada", {}))


WRITER = policy()


def allows(line, headers=None, body=b"", under=WRITER):
    fields = [(name.encode(), value.encode()) for name, value in (headers or {}).items()]
    return on_request(under, *line.split(), headers=fields, body=body).decision == "allow"


def batch(*keys):
    return f"<Delete>{''.join(f'<Object><Key>{key}</Key></Object>' for key in keys)}</Delete>".encode()


@pytest.mark.parametrize("where", ["hosts", "bucket_hosts"])
@pytest.mark.parametrize("prefix", ["prefix=work,", "prefix=work/,", ""])
@pytest.mark.parametrize(("access", "expected"), [("read", READS), ("write", READS | WRITES)])
def test_of_all_that_s3_can_do_only_the_plain_calls_are_allowed(where, prefix, access, expected):
    model, allowed = botocore.session.get_session().get_service_model("s3"), set()
    under, root = policy(f"{prefix}access={access}", where), "/data" if where == "hosts" else ""
    for operation in map(model.operation_model, model.operation_names):
        path, _, query = operation.http["requestUri"].partition("?")
        if not path.startswith("/{Bucket}"):
            continue
        shape = operation.input_shape
        needed = [shape.members[name].serialization for name in shape.required_members]
        pairs = [query, *(f"{each['name']}=1" for each in needed if each.get("location") == "querystring")]
        pairs += ["prefix=work/"] if "Prefix" in shape.members else []
        target = f"{path.replace('/{Bucket}', root).replace('{Key+}', 'work/a') or '/'}?{'&'.join(pairs)}"
        body = batch("work/a") if operation.name == "DeleteObjects" else b""
        allowed |= {operation.name} if allows(f"{operation.http['method']} {target}", body=body, under=under) else set()
    assert allowed == expected


@pytest.mark.parametrize(
    "line",
    [
        *("GET /data/work", "GET /data/workshop/a", "GET /data/Work/a", "GET /data2/work/a", "GET /data//work/a"),
        *("GET /data/work/../a", "GET /data/work/%2E%2e/a", "GET /data/work/%252e%252e/a", "GET /data/work/..%5Ca"),
        *(
            "GET /data/work/%ff",
            "GET /data/work/a%0A",
            "GET /data/work/%",
            "GET /data/%2577ork/a",
            "GET /data",
            "GET /",
        ),
        *("GET /data?prefix=work/&prefix=", "GET /data?Prefix=work/", "GET /data?prefix=work/&%70refix=a"),
        *("GET /data?x-id=;prefix=work/", "GET /data?prefix=work/;acl", "GET /data?prefix=work/&marker=../a"),
        *("GET /data/work/a?versionId=1", "DELETE /data/work/a?versionId=1", "GET /data/work/a?ACL"),
        *("PUT /data/work/a?x-amz-acl=public-read", "PUT /data/work/a?X-Amz-Copy-Source=data/work/b"),
        *("PUT /data/work/a?x-amz-grant-read=a", "PUT /data/work/a?partNumber=1&uploadId=a%2F..%2Fb"),
        *("DELETE /data/work/a?uploadId=..", "POST /data/work/a", "POST /data", "GET /data/work/a?_method=DELETE"),
    ],
)
def test_a_target_cannot_leave_the_folder(line):
    assert (allows("GET /data/work/a?x-id=GetObject"), allows(line)) == (True, False)


@pytest.mark.parametrize(
    "header",
    [
        *("x-amz-acl: public-read", "X-Amz-Grant-Read: id=1", "x_amz_acl: private", "x-goog-acl: public-read"),
        *("x-amz-tagging: a=b", "x-amz-object-lock-mode: COMPLIANCE", "x-amz-website-redirect-location: /a"),
        *("x-amz-rename-source: data/a", "x-amz-trailer: x-amz-acl", "X-Amz-Meta-Snowball-Auto-Extract: true"),
        *(f"x-amz-copy-source: {source}" for source in ("data/a", "other/work/a", "data/work/../a", "data/work", "")),
        *(f"x-amz-copy-source: data/work/{rest}" for rest in ("%2e%2e/a", "a?versionId=1", "a%3FversionId=1", "a,b/c")),
        "x-amz-copy-source: arn:aws:s3:eu-west-1:1:accesspoint/data/object/work/a",
    ],
)
def test_a_header_cannot_do_more_than_write(header):
    usual = {"X-Amz-Copy-Source": "/data%2Fwork/b", "x-amz-meta-note": "a", "X-Amz-Acl": "private"}
    usual["x-amz-object-annotation-directive"] = "EXCLUDE"
    assert allows("PUT /data/work/a", usual)
    assert not allows("PUT /data/work/a", dict([header.split(": ")]))
    assert not allows("PUT /data/work/a", usual | dict([header.split(": ")]))


@pytest.mark.parametrize(
    "body",
    [
        *(batch("work/a", key) for key in ("a", "work/&#46;&#x2e;/a", "work/.. ", "work/&a;", "<![CDATA[work/a]]>")),
        *(batch(), batch("work/a</Key><Key>b"), batch("work/<!---->a"), batch("work/a") * 2, batch(*["work/a"] * 1001)),
        batch("work/a").replace(b"</Key>", b"</Key><VersionId>1</VersionId>"),
        b'<?xml version="1.0" encoding="utf-7"?>' + batch("work/a"),
        b'<!DOCTYPE Delete [<!ENTITY a "b">]>' + batch("work/a"),
        batch("work/a").decode().encode("utf-16"),
    ],
    ids=range(14),
)
def test_a_batch_delete_is_read_whole(body):
    assert allows("POST /data?delete", body=batch(*["work/&amp;a"] * 1000))
    assert not allows("POST /data?delete", body=body)


def test_a_listing_goes_on_only_within_its_prefix():
    start = "GET /data?list-type=2&prefix=work/&"
    assert all(allows(f"{start}continuation-token={token}") for token in ("work/a", "1a2b", "d29yay8/"))
    assert not any(
        allows(start + rest) for rest in ("continuation-token=pay/", "start-after=pay/", "start-after=a%252F")
    )


@pytest.mark.parametrize("name", ["marker", "list-type=2&start-after", "list-type=2&continuation-token"])
def test_a_delimiter_cannot_cut_a_position_back_to_the_folder_above(name):
    def lists(position, delimiter):
        return allows(f"GET /data?prefix=runs/a/&delimiter={delimiter}&{name}={position}", under=nested)

    nested = policy("prefix=runs/a")
    assert lists("runs/a/b/", "/") and lists("runs/a/", "")
    assert not (lists("runs/a/", "/") or lists("runs/a/b", "a/b") or lists("runs/a/%2562", "a/b"))


def test_only_aws_s_own_store_is_trusted_with_an_opaque_token():
    def read(host):
        return s3.read_call(Request("GET", "https", host, 443, "/a?list-type=2&prefix=a/&continuation-token=1u/X", []))

    for host in ("s3", "a.b.s3.eu-west-1", "a.s3-fips.dualstack.us-gov-west-1", "bucket.vpce-1.s3.eu-west-1.vpce"):
        assert read(f"{host}.amazonaws.com").action == "list"
    assert read("s3.cn-north-1.amazonaws.com.cn").action == "list"
    for host in ("s3-1.eu-west-1.elb", "s3-1.elb.eu-west-1", "ec2-192-0-2-1.compute-1"):
        with pytest.raises(Unreadable, match="outside its prefix"):
            read(f"{host}.amazonaws.com")


@pytest.mark.parametrize("task", ["a", "a/b", "", "/", "/b", "a/"])
def test_a_label_with_an_empty_segment_opens_no_folder(task):
    rules = Policy(preset("bucket=data,hosts=a.test,prefix=runs/${labels.task}"))
    under = SandboxPolicy(rules, Identity("box", "ada", "ada", {"task": task}))
    for line in (f"GET /data/runs/{task}/other/secret", f"GET /data?prefix=runs/{task}/"):
        assert allows(line, under=under) == (task in ("a", "a/b"))


def test_a_sandbox_without_the_prefixs_label_is_told_to_get_it():
    verdict = on_request(policy("prefix=runs/${labels.task}"), "GET", "/data/runs/a/file")
    assert (verdict.decision, verdict.next) == ("deny", "Start the sandbox with that --label.")
    assert "it needs the label 'task'" in verdict.reason


def test_a_whole_bucket_is_its_objects_and_not_itself():
    whole = policy("access=write")
    assert allows("DELETE /data/a", under=whole) and allows("GET /data", under=whole)
    assert not any(allows(f"DELETE /data{rest}", under=whole) for rest in ("", "/", "//", "/%2F", "/.", "/a/.."))


def test_the_default_hosts_are_aws_s_and_no_other_store_is_taken_for_virtual_hosted():
    def hosts(parameters):
        return {host for rule in preset(f"bucket=data{parameters}").rules for host in rule.hosts}

    assert hosts("") == {"s3.amazonaws.com", "data.s3.amazonaws.com"}
    assert hosts(",region=eu-west-1") - hosts("") == {"s3.eu-west-1.amazonaws.com", "data.s3.eu-west-1.amazonaws.com"}
    assert hosts(",hosts=a.test") == hosts(",bucket_hosts=a.test") == {"a.test"}


@pytest.mark.parametrize(
    "mistake",
    ["bucket=s3://b", "bucket=b/a", "bucket=*", "prefix=a/*", "prefix=/", "prefix=a/..", "access=rw", "hosts=*.a.test"],
)
def test_a_parameter_that_would_mean_something_else_is_refused(mistake):
    with pytest.raises(UsageError, match=f"'{mistake.partition('=')[0]}' cannot be"):
        preset(f"bucket=data,{mistake}")


@given(st.lists(st.text("ab/.%2e&<>+ é\\;?", min_size=1, max_size=8), min_size=1, max_size=3))
def test_names_are_read_as_they_were_written_or_not_at_all(keys):
    root = ElementTree.Element("Delete")
    for key in keys:
        ElementTree.SubElement(ElementTree.SubElement(root, "Object"), "Key").text = key
    source = [(b"x-amz-copy-source", quote(f"/b/{keys[-1]}").encode())]
    try:
        assert s3.deleted_keys(ElementTree.tostring(root)) == keys
        call = s3.read_call(Request("PUT", "https", "a.test", 443, quote(f"/{keys[0]}"), source))
    except Unreadable:
        assert any("." in key or "%" in key for key in keys)
    else:
        assert (call.path, call.source) == (f"/{keys[0]}", f"/b/{keys[-1]}")
        assert not any(".." in key.split("/") for key in keys)
