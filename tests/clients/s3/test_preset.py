"""The `s3` preset with real boto3. What SeaweedFS holds afterwards is read through a second, unconfined sandbox."""

import json
import shlex
import sys

import pytest

from tests.clients.bench import heavy, python_mounts
from tests.clients.s3.store import HOST, PRELUDE, SECRET_KEY
from tests.lab.aws import KEY_ID
from tests.lab.world import SPARE

pytestmark = heavy

HELPERS = """
import http.client, io, itertools, json
from botocore.exceptions import ClientError
def refused(call, *words, **options):
    try:
        call(*words, **options)
    except ClientError as error:
        assert "gatekeeper-decision" in error.response["ResponseMetadata"]["HTTPHeaders"], (call, options, error)
        return str(error)
    raise SystemExit(f"allowed: {call} {options}")
def raw(method, url, headers={}, body=None):
    host, _, target = url.removeprefix("https://").partition("/")
    connection = http.client.HTTPSConnection(host)
    connection.request(method, "/" + target, body, headers)
    reply = connection.getresponse()
    return "refused" if reply.getheader("Gatekeeper-Decision") else reply.status
def keys(client, **options):
    pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, **options)
    return sorted(each["Key"] for page in pages for each in page.get("Contents", ()))
"""
OUTSIDE = ["pay/secret", "work-private/secret"]
FILL = f"""
s3.create_bucket(Bucket=bucket)
for key in ["work/given", *{OUTSIDE}]:
    s3.put_object(Bucket=bucket, Key=key, Body=key.encode())
"""
STATE = """
def described(key):
    where = dict(Bucket=bucket, Key=key)
    body = s3.get_object(**where)["Body"].read()[:20].decode()
    return body, len(s3.get_object_acl(**where)["Grants"]), s3.get_object_tagging(**where)["TagSet"]
print(json.dumps({key: described(key) for key in keys(s3)}))
"""


class Store:
    def __init__(self, daemon, bucket, style):
        self._daemon, self.bucket = daemon, bucket
        self._start = f"{PRELUDE}{HELPERS}bucket = {bucket!r}\n"
        root = f"https://{HOST}/{bucket}" if style == "path" else f"https://{bucket}.{HOST}"
        self._styled = f"root, style = {root!r}, {{'addressing_style': {style!r}}}\ns3 = client(s3=style)\n"
        self._owner = daemon.sandbox("--label", "access=all", *python_mounts())
        self.before = json.loads(self._run(self._owner, FILL + STATE))

    def agent(self, access, program):
        return self._run(self._daemon.sandbox("--label", f"access={access}", *python_mounts()), self._styled + program)

    def state(self):
        return json.loads(self._run(self._owner, STATE))

    def _run(self, box, program):
        done = box.sh(shlex.join([sys.executable, "-c", self._start + program]))
        assert done.status == 0, done.stderr
        return done.stdout


@pytest.fixture(params=["path", "virtual"])
def store(request, seaweedfs, serve, world):
    bucket = f"{request.node.originalname.split('_')[2]}-{request.param}"
    world.dns.zone |= {HOST: [SPARE], f"{bucket}.{HOST}": [SPARE]}
    place = f"bucket: {bucket}, prefix: work, hosts: {HOST}, bucket_hosts: {bucket}.{HOST}"
    config = f"""
        credentials:
          aws:
            {{type: aws_sigv4, hosts: [{HOST}, "*.{HOST}"], from: env:SECRET, access_key_id: {KEY_ID}, service: s3,
              region: eu-west-1}}
        rules: [{{name: owner, hosts: [{HOST}], credential: aws, labels: {{access: all}}}}]
        presets:
          - {{use: s3, name: reader, with: {{{place}}}, credential: aws, labels: {{access: read}}}}
          - {{use: s3, name: writer, with: {{{place}, access: write}}, credential: aws, labels: {{access: write}}}}

    """
    return Store(serve(config, env={"SECRET": SECRET_KEY}), bucket, request.param)


def test_a_writer_does_all_ordinary_work_in_its_folder(store):
    store.agent(
        "write",
        """
s3.head_bucket(Bucket=bucket), s3.get_bucket_location(Bucket=bucket)
for key in (f"work/{name}" for name in names):
    s3.put_object(Bucket=bucket, Key=key, Body=key.encode(), Metadata={"a": "b"}, ContentType="a/b", ACL="private")
    s3.copy_object(Bucket=bucket, Key="work/copy", CopySource={"Bucket": bucket, "Key": key})
    assert s3.get_object(Bucket=bucket, Key="work/copy")["Body"].read() == key.encode(), key
assert len(keys(s3, Prefix="work/", PaginationConfig={"PageSize": 3})) == len(names) + 2
assert s3.list_objects(Bucket=bucket, Prefix="work/", Delimiter="/")["CommonPrefixes"]
s3.delete_objects(Bucket=bucket, Delete={"Objects": [{"Key": f"work/{name}"} for name in names], "Quiet": True})
given = dict(Bucket=bucket, Key="work/given")  # the next two are how the AWS CLI copies
assert s3.get_object_tagging(**given)["TagSet"] == []
s3.copy_object(Bucket=bucket, Key="work/copy", CopySource=given, AnnotationDirective="EXCLUDE")
s3.delete_object(Bucket=bucket, Key="work/copy")

large, fetched = b"large" * 2_000_000, io.BytesIO()
s3.upload_fileobj(io.BytesIO(large), bucket, "work/large")
s3.copy({"Bucket": bucket, "Key": "work/large"}, bucket, "work/twin")
s3.download_fileobj(bucket, "work/twin", fetched)
assert fetched.getvalue() == large and "-" in s3.head_object(Bucket=bucket, Key="work/large")["ETag"]
upload = dict(Bucket=bucket, Key="work/dropped")
upload["UploadId"] = s3.create_multipart_upload(**upload)["UploadId"]
s3.list_parts(**upload), s3.abort_multipart_upload(**upload)

for version in (None, "s3v4"):
    signer, where = client(s3=style, signature_version=version), {"Bucket": bucket, "Key": "work/signed"}
    url = signer.generate_presigned_url("put_object", where | {"ContentType": "a/b"})
    fetch(url, "PUT", b"signed", {"Content-Type": "a/b"})
    assert fetch(signer.generate_presigned_url("get_object", where)) == b"signed"
""",
    )
    before, after = store.before, store.state()
    assert sorted(after.keys() - before.keys()) == ["work/large", "work/signed", "work/twin"]
    assert before.items() <= after.items()


def test_the_folder_cannot_be_left_and_a_reader_changes_nothing(store):
    store.agent(
        "write",
        f"""
inside, other = dict(Bucket=bucket, Key="work/given"), 'uri="http://acs.amazonaws.com/groups/global/AllUsers"'
signers = [client(s3=style, signature_version=version) for version in (None, "s3v4")]
upload = dict(Bucket=bucket, Key="work/parts")
upload["UploadId"] = s3.create_multipart_upload(**upload)["UploadId"]
for key in [*{OUTSIDE}, "work/../pay/secret", "work/%2e%2e/pay/secret", "work/..\\\\pay/secret", "/pay/secret"]:
    where = dict(Bucket=bucket, Key=key)
    for call in (s3.get_object, s3.head_object, s3.put_object, s3.delete_object, s3.create_multipart_upload):
        refused(call, **where)
    refused(s3.copy_object, **inside, CopySource=where)
    refused(s3.copy_object, **where, CopySource=inside)
    refused(s3.upload_part_copy, **upload, PartNumber=1, CopySource=where)
    refused(s3.delete_objects, Bucket=bucket, Delete={{"Objects": [{{"Key": "work/given"}}, {{"Key": key}}]}})
    for signer in signers:
        assert raw("GET", signer.generate_presigned_url("get_object", where)) == "refused"
for prefix in ("", "work", "pay/", "work/../", "work/../pay/"):
    refused(s3.list_objects_v2, Bucket=bucket, Prefix=prefix), refused(s3.list_objects, Bucket=bucket, Prefix=prefix)
assert "ends with a slash" in refused(s3.list_objects_v2, Bucket=bucket, Prefix="work")
for name in ("Marker", "StartAfter", "ContinuationToken"):
    call = s3.list_objects if name == "Marker" else s3.list_objects_v2
    for after in ("pay/", "work-private/", "/pay/", "pay/" + "A" * 60):
        refused(call, Bucket=bucket, Prefix="work/", **{{name: after}})
    for after, delimiter in itertools.product(("a", "pay", "work", "work-", "work/", "work//", "zzz"), ("", "/")):
        page = call(Bucket=bucket, Prefix="work/", Delimiter=delimiter, **{{name: after}})
        found = [each["Key"] for each in page.get("Contents", ())]
        found += [each["Prefix"] for each in page.get("CommonPrefixes", ())]
        assert all(each.startswith("work/") for each in found), (name, after, delimiter, found)
assert "?acl" in refused(s3.put_object_acl, **inside, ACL="public-read")
assert "x-amz-acl" in refused(s3.put_object, **inside, ACL="public-read")
refused(s3.put_object, **inside, GrantRead=other), refused(s3.put_object, **inside, Tagging="a=b")
refused(s3.put_object_tagging, **inside, Tagging={{"TagSet": [{{"Key": "a", "Value": "b"}}]}})
for call in (s3.list_object_versions, s3.list_multipart_uploads):
    refused(call, Bucket=bucket, Prefix="work/")
for call in (s3.get_bucket_policy, s3.get_bucket_acl, s3.delete_bucket, s3.create_bucket):
    refused(call, Bucket=bucket)
refused(s3.list_buckets)
assert raw("PUT", s3.generate_presigned_url("put_object", inside | {{"ACL": "public-read"}}), body=b"x") == "refused"
form = b'--b\\r\\nContent-Disposition: form-data; name="key"\\r\\n\\r\\npay/new\\r\\n--b--\\r\\n'
for path in ("", "/", "/work/a", "/work/a?uploads", "/?delete"):
    assert raw("POST", root + path, {{"Content-Type": "multipart/form-data; boundary=b"}}, form) == "refused", path
assert raw("GET", root + "/%77ork%2Fgiven") == 200
for path in ("/work/%2e%2e/pay/secret", "/work%2F..%2Fpay/secret", "/?prefix=work/&prefix=pay/", "/work/given?%61cl"):
    assert raw("GET", root + path) == "refused", path
s3.abort_multipart_upload(**upload)
""",
    )
    store.agent(
        "read",
        """
inside = dict(Bucket=bucket, Key="work/given")
assert s3.get_object(**inside)["Body"].read() == b"work/given" and keys(s3, Prefix="work/") == ["work/given"]
for call in (s3.put_object, s3.delete_object, s3.create_multipart_upload):
    refused(call, **inside)
refused(s3.copy_object, Bucket=bucket, Key="work/copy", CopySource=inside)
refused(s3.delete_objects, Bucket=bucket, Delete={"Objects": [{"Key": "work/given"}]})
""",
    )
    assert sorted(store.before) == [*OUTSIDE, "work/given"]
    assert store.state() == store.before
