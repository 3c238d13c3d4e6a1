"""One SeaweedFS for all of these tests, since it is slow to start."""

import json
import subprocess
import time

import pytest

from tests.clients.bench import CHECKOUT
from tests.clients.s3.store import GLOBAL_HOST, HOST, SECRET_KEY
from tests.lab.aws import KEY_ID
from tests.lab.processes import descendants, is_running
from tests.lab.waiting import eventually
from tests.lab.world import SPARE


@pytest.fixture(scope="package")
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
            servers = descendants(process.pid)  # they end a moment after bubblewrap, and hold their ports
            process.kill()
            eventually(lambda: not any(map(is_running, servers)) and not is_listening(), 60)
