"""Real boto3, holding only placeholders, against SeaweedFS, which verifies each signature."""

import shlex
import sys

import pytest

from tests.clients.bench import heavy, python_mounts
from tests.clients.s3.store import GLOBAL_HOST, HOST, PRELUDE, SECRET_KEY
from tests.lab.aws import KEY_ID
from tests.lab.world import SPARE

pytestmark = heavy


@pytest.fixture
def python(seaweedfs, serve, world):
    """Runs a program in a sandbox whose broker has a secret key, and gives the result."""
    world.dns.zone |= {HOST: [SPARE], GLOBAL_HOST: [SPARE]}
    config = f"""
        credentials:
          aws: {{type: aws_sigv4, hosts: [{HOST}, {GLOBAL_HOST}], from: env:SECRET, access_key_id: {KEY_ID}}}
        rules: [{{name: aws, hosts: [{HOST}, {GLOBAL_HOST}], credential: aws}}]
    """

    def run(program, secret=SECRET_KEY):
        box = serve(config, env={"SECRET": secret}).sandbox(*python_mounts())
        return box.sh(shlex.join([sys.executable, "-c", PRELUDE + program]))

    return run


def test_objects_with_any_name_are_stored_listed_and_copied(python, gatekeeper):
    done = python("""
s3.create_bucket(Bucket="names")
for name in names:
    s3.put_object(Bucket="names", Key=name, Body=name.encode())
    assert s3.get_object(Bucket="names", Key=name)["Body"].read() == name.encode(), name
    assert s3.list_objects_v2(Bucket="names", Prefix=name)["KeyCount"] == 1, name
    s3.copy_object(Bucket="names", Key="copy", CopySource={"Bucket": "names", "Key": name})
""")
    assert (done.status, gatekeeper.violations()) == (0, []), done.stderr


@pytest.mark.parametrize("version", [None, "s3v4"])
def test_a_presigned_url_works_however_its_client_spells_the_name(python, gatekeeper, version):
    done = python(f"""
signer, bucket = client(signature_version={version!r}), "presigned-{str(version).lower()}"
s3.create_bucket(Bucket=bucket)
for name in names:
    where = {{"Bucket": bucket, "Key": name}}
    url = signer.generate_presigned_url("put_object", where | {{"ContentType": "a/b", "Metadata": {{"note": "c d"}}}})
    assert ("AWSAccessKeyId=" in url) == {version is None}
    fetch(url, "PUT", name.encode(), {{"Content-Type": "a/b", "x-amz-meta-note": "c d"}})
    stored = s3.head_object(**where)
    assert (stored["ContentType"], list(stored["Metadata"].values())) == ("a/b", ["c d"]), stored

    url = signer.generate_presigned_url("get_object", where | {{"ResponseContentDisposition": 'a; b="c+d.txt"'}})
    path, _, query = url.partition("?")
    start, text = path.split(bucket)[0] + bucket + "/", name.encode()
    spellings = [urllib.parse.quote(name, safe="/!$&'()*+,;=:@"), "".join(f"%{{byte:02x}}" for byte in text)]
    for each in (url, *(f"{{start}}{{spelling}}?{{query}}" for spelling in spellings)):
        assert fetch(each) == text, each
""")
    assert (done.status, gatekeeper.violations()) == (0, []), done.stderr


def test_a_presigned_url_for_the_global_endpoint_needs_no_region(python):
    """SeaweedFS checks a Version 2 signature as AWS does only for a plain name, with the bucket in the path."""
    done = python(f"""
s3.create_bucket(Bucket="a.bucket")
where, signer = {{"Bucket": "a.bucket", "Key": "plain"}}, client("https://{GLOBAL_HOST}")
url = signer.generate_presigned_url("put_object", where | {{"ContentType": "a/b"}})
assert url.startswith("https://{GLOBAL_HOST}/") and "AWSAccessKeyId=" in url, url
fetch(url, "PUT", b"content", {{"Content-Type": "a/b"}})
assert fetch(signer.generate_presigned_url("get_object", where)) == b"content"
""")
    assert done.status == 0, done.stderr


@pytest.mark.parametrize("endpoint", [f"https://{GLOBAL_HOST}", f"https://{HOST}"])
def test_the_server_refuses_what_another_key_signs(python, endpoint):
    url = f'client({endpoint!r}).generate_presigned_url("get_object", {{"Bucket": "a.bucket", "Key": "a"}})'
    assert "SignatureDoesNotMatch" in python(f"fetch({url})", secret="another-secret-key").stderr
