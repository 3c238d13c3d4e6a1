"""Real boto3, holding only placeholders, against SeaweedFS, which verifies each signature."""

import json
import shlex
import subprocess
import sys
import time

import pytest

from tests.clients.bench import CHECKOUT, heavy, python_mounts
from tests.lab.aws import KEY_ID
from tests.lab.processes import descendants, is_running
from tests.lab.waiting import eventually
from tests.lab.world import SPARE

pytestmark = heavy

SECRET_KEY = "canary/with+odd=characters%2F&more"
HOST = "s3.forge.test"
GLOBAL_HOST = "s3.amazonaws.com"  # in the lab's own zone
NAMES = ["plain", "a b", "a+b", "é/日本語/😀", "(1)!*'", "a=b&c,d;e:f@g$", "100%", "%2F%41", "a?b#c", '~[x]{y}^|`<>"']
PRELUDE = f"""
import boto3, botocore.config, urllib.error, urllib.parse, urllib.request
def client(endpoint="https://{HOST}", **options):
    settings = botocore.config.Config(retries={{"total_max_attempts": 1}}, **options)
    return boto3.client("s3", endpoint_url=endpoint, region_name="eu-west-1", config=settings)
def fetch(url, method="GET", data=None, headers={{}}):
    try:
        return urllib.request.urlopen(urllib.request.Request(url, data, headers, method=method)).read()
    except urllib.error.HTTPError as error:
        raise SystemExit(f"{{method}} {{url}}: {{error.read()}}")
s3, names = client(), {NAMES!r}
"""


@pytest.fixture(scope="module")
def seaweedfs(sealed_world, tmp_path_factory):
    folder, program = tmp_path_factory.mktemp("s3"), CHECKOUT / "build/seaweedfs/bin/weed"
    assert program.exists(), "SeaweedFS is missing: run `make test-clients`"
    keys = [{"accessKey": KEY_ID, "secretKey": SECRET_KEY}]
    (folder / "s3.json").write_text(
        json.dumps({"identities": [{"name": "a", "credentials": keys, "actions": ["Admin"]}]})
    )
    (folder / "tls.pem").write_bytes(sealed_world.authority.issue([HOST, f"*.{HOST}", GLOBAL_HOST], time.time()))
    flags = f"""
        -dir=/tmp -ip={SPARE} -master.telemetry=false -master.volumeSizeLimitMB=16 -volume.max=64 -volume.port=8081
        -volume.minFreeSpace=1MiB -s3 -s3.port=443 -s3.config=s3.json -s3.cert.file=tls.pem -s3.key.file=tls.pem
        -s3.domainName={HOST}
    """.split()
    # Its parts talk over sockets with fixed names in /tmp, which another worker's server would take over.
    own_tmp = ["bwrap", "--dev-bind", "/", "/", "--bind", folder, "/tmp", "--ro-bind", program, "/tmp/weed"]
    words = [*own_tmp, "--chdir", "/tmp", "--clearenv", "--unshare-pid", "--as-pid-1", "--die-with-parent"]
    with sealed_world.network.in_world(), (folder / "log").open("w") as log:
        process = subprocess.Popen([*words, "/tmp/weed", "server", *flags], stdout=log, stderr=log)

    def is_listening():
        with sealed_world.socket() as master:
            return master.connect_ex((SPARE, 9333)) == 0

    def is_ready():
        """S3 listens, and the master has room for a file."""
        assert process.poll() is None, (folder / "log").read_text()
        with sealed_world.socket() as s3, sealed_world.socket() as master:
            if s3.connect_ex((SPARE, 443)) or master.connect_ex((SPARE, 9333)):
                return False
            master.sendall(b"GET /dir/assign HTTP/1.0\r\n\r\n")
            return b" 200 " in master.recv(64)

    with process:
        try:
            eventually(is_ready, 120)
            yield
        finally:
            servers = descendants(process.pid)  # they end a moment after bubblewrap, and the next needs their ports
            process.kill()
            eventually(lambda: not any(map(is_running, servers)) and not is_listening(), 60)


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
