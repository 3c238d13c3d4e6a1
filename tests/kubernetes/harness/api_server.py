"""An API server and etcd with no node, on the loopback of the tests' sealed network, as kind's is on a host's."""

import json
import subprocess
import time

from tests.kubernetes.harness.machine import PROGRAMS
from tests.kubernetes.harness.pods import until
from tests.lab.client_certificates import PrivateCa, inline, kubeconfig

BIN = (PROGRAMS / "conda/bin").resolve()
PORT = 16443
TOKEN = "agent-token-8c1d7e52a9f04b36"
# For a sandbox, which sees only /usr.
CLIENTS = [f"--ro={BIN}:/opt/kube", "--env=PATH=/opt/kube:/usr/bin:/bin"]


class ApiServer:
    """The user `agent` may do anything, so only gatekeeper refuses. All of its requests are audited."""

    def __init__(self, folder):
        self.folder, self.ca, self.url = folder, PrivateCa(), f"https://127.0.0.1:{PORT}"
        audited = {"level": "Metadata", "users": ["agent"]}
        for name, text in {
            "ca.crt": self.ca.pem.decode(),
            "server.pem": self.ca.authority.issue(["127.0.0.1"], time.time()).decode(),
            "tokens.csv": f"{TOKEN},agent,1,system:masters\n",
            "audit.json": json.dumps({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [audited]}),
        }.items():
            (folder / name).write_text(text)
        self.admin = self.kubeconfig("admin", inline(self.ca.client("admin", "system:masters")))
        self.agent = self.kubeconfig("agent", inline(self.ca.client("agent", "system:masters")))
        self._processes = []
        try:
            self._start()
        except BaseException as error:
            error.add_note((folder / "log").read_text()[-4000:])
            self.close()
            raise

    def _start(self):
        etcd = "http://127.0.0.1:12379"
        of_etcd = [f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"]
        of_etcd.append("--listen-peer-urls=http://127.0.0.1:12380")
        of_server = [
            *(f"--etcd-servers={etcd}", "--bind-address=127.0.0.1", f"--secure-port={PORT}"),
            *("--advertise-address=203.0.113.20", "--endpoint-reconciler-type=none"),
            "--watch-cache=false",  # with this etcd, a cached watch waits three seconds to start
            *("--tls-cert-file=server.pem", "--tls-private-key-file=server.pem"),
            *("--client-ca-file=ca.crt", "--token-auth-file=tokens.csv", "--authorization-mode=RBAC"),
            *("--service-account-key-file=server.pem", "--service-account-signing-key-file=server.pem"),
            *("--service-account-issuer=https://cluster.test", "--disable-admission-plugins=ServiceAccount"),
            *("--audit-policy-file=audit.json", "--audit-log-path=audit.log"),
        ]
        with (self.folder / "log").open("w") as log:
            for name, flags in (("etcd", of_etcd), ("kube-apiserver", of_server)):
                self._processes.append(subprocess.Popen([BIN / name, *flags], cwd=self.folder, stderr=log, env={}))
        until(lambda: self.kubectl("get", "--raw=/readyz", check=False).returncode == 0)

    def kubeconfig(self, name, user):
        return kubeconfig(self.folder / f"{name}.conf", self.url, self.ca.pem, user)

    def kubectl(self, *arguments, check=True) -> subprocess.CompletedProcess:
        words = [BIN / "kubectl", f"--kubeconfig={self.admin}", *arguments]
        done = subprocess.run(words, capture_output=True, text=True, env={"HOME": str(self.folder)}, timeout=120)
        assert not (check and done.returncode), done.stderr
        return done

    def audited(self) -> list[dict]:
        """The requests that have arrived from `agent`. Each is written before it is handled."""
        events = map(json.loads, (self.folder / "audit.log").read_text().split("\n")[:-1])
        return [event for event in events if event["stage"] == "RequestReceived"]

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()
