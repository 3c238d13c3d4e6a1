"""Turning a kubeconfig context into what the broker needs. A child of the supervisor does it, and then ends."""

import json
import os
import pwd
import shutil
import signal
import subprocess
import time
from base64 import b64encode
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import msgspec
from msgspec import Struct

from gatekeeper.config import kubeconfig
from gatekeeper.config.kubeconfig import BadKubeconfig, Context, Plugin
from gatekeeper.core import limits
from gatekeeper.credentials.sources.files import SecretUnavailable
from gatekeeper.credentials.sources.logins import Login
from gatekeeper.linux import namespaces, syscalls
from gatekeeper.linux.files import trace
from gatekeeper.policy.cluster_schema import KubeContext

_FILE_SECONDS = 10.0  # how soon a changed kubeconfig is noticed
_PLUGIN_SECONDS = 300.0  # for a plugin's answer that names no expiry
_PLUGIN_SETTINGS = "client.authentication.k8s.io/exec"


class _Status(Struct, frozen=True, rename="camel"):
    """The `status` of an ExecCredential."""

    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: datetime | None = None


class _ExecCredential(Struct, frozen=True):
    """What an exec plugin prints."""

    status: _Status


def check(source: KubeContext) -> None:
    """Raise SecretUnavailable for what can be told without reading a key's file or running a plugin."""
    try:
        context = _context(source)
        for path in (*context.secret_files, *context.public_files):
            if not os.path.isfile(path):  # noqa: PTH113 - Path's raises for a closed folder
                raise BadKubeconfig(f"the context '{context.name}' names a file that is missing: {path}")
        if context.user.exec:
            _program(context.user.exec)
    except BadKubeconfig as error:
        raise SecretUnavailable(f"cannot be used: {error}") from None


def log_in(source: KubeContext) -> Login:
    """Read the context and run any plugin. Under root, this process becomes the kubeconfig's owner for good."""
    try:
        _become_owner(source.files)
        context = _context(source)
        user, cluster = context.user, context.cluster
        ca = kubeconfig.content(cluster.certificate_authority_data, cluster.certificate_authority)
        token = kubeconfig.content(None, user.token_file).strip() or (user.token or "").strip().encode()
        chain = kubeconfig.content(user.client_certificate_data, user.client_certificate)
        key, seconds = kubeconfig.content(user.client_key_data, user.client_key), _FILE_SECONDS
        if user.exec and not (token or key):
            status = _run(user.exec, context, ca)
            token, chain, key = map(str.encode, (status.token, status.client_certificate_data, status.client_key_data))
            expiry = status.expiration_timestamp
            seconds = max(expiry.timestamp() - time.time(), 1.0) if expiry else _PLUGIN_SECONDS
    except BadKubeconfig as error:
        raise SecretUnavailable(f"cannot be used: {error}") from None
    acting = [("User", user.as_user), ("Uid", user.as_uid), *(("Group", group) for group in user.as_groups or ())]
    headers = [(f"Impersonate-{name}".encode(), value.encode()) for name, value in acting if value]
    return Login(token, chain, key, ca, cluster.tls_server_name, headers, seconds)


def _context(source: KubeContext) -> Context:
    context = kubeconfig.read(source.files, source.context)
    if context.server != source.server:
        raise BadKubeconfig(
            f"the context '{context.name}' is for {context.server}, and the rules are for {source.server}; "
            "reload the daemon or start the run again"
        )
    return context


def _become_owner(files: tuple[str, ...]) -> None:
    """Whoever can replace a kubeconfig chooses which files are read and what is run, so that is done as them."""
    if not namespaces.is_real_root():
        return
    found = [status for file in files for status in _on_the_way(Path(file))]
    if not (owners := {each.st_uid for each in found} - {0}):
        return
    if len(owners) > 1:
        raise BadKubeconfig("its files and their folders belong to several users besides root")
    uid = owners.pop()
    if os.environ.get("SUDO_UID") != str(uid):  # the daemon's variables may hold secrets that are not theirs
        for name in os.environ.keys() - {"PATH", "LANG"}:
            del os.environ[name]
    gid, groups = next(each.st_gid for each in found if each.st_uid == uid), []
    with suppress(KeyError):
        account = pwd.getpwuid(uid)
        gid, groups = account.pw_gid, os.getgrouplist(account.pw_name, account.pw_gid)
        os.environ.update(HOME=account.pw_dir, USER=account.pw_name, LOGNAME=account.pw_name)
    os.setgroups(groups)
    os.setgid(gid)
    os.setuid(uid)


def _on_the_way(file: Path) -> list[os.stat_result]:
    """A file, and the links and folders that lead to it. A missing one could be anyone's by the time it is read."""
    try:
        real, links = trace(file)
        return [step.lstat() for end in (file, real, *links) for step in (end, *end.parents)]
    except OSError as error:
        raise BadKubeconfig(f"cannot read {file}: {error.strerror}") from None


def _program(plugin: Plugin) -> str:
    if (found := shutil.which(plugin.command)) is None:
        raise BadKubeconfig(f"its exec plugin is missing or not executable: {plugin.command}")
    return found


def _run(plugin: Plugin, context: Context, ca: bytes) -> _Status:
    """Its standard error is discarded, since that may quote a secret."""
    spec: dict[str, object] = {"interactive": False}
    if plugin.provide_cluster_info:
        cluster = context.cluster
        settings = next((each.extension for each in cluster.extensions or () if each.name == _PLUGIN_SETTINGS), None)
        facts = {"server": cluster.server, "tls-server-name": cluster.tls_server_name, "config": settings}
        facts["certificate-authority-data"] = b64encode(ca).decode()
        spec["cluster"] = {key: value for key, value in facts.items() if value}
    variables = {
        each.name: json.dumps(each.value) if isinstance(each.value, bool) else each.value or ""
        for each in plugin.env or ()
    }
    request = json.dumps({"kind": "ExecCredential", "apiVersion": plugin.api_version, "spec": spec})
    output = syscalls.sealable_memfd(b"plugin")  # not a pipe, which an agent that the plugin starts could keep open
    process = subprocess.Popen(
        [_program(plugin), *(plugin.args or ())],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.DEVNULL,
        env={**os.environ, **variables, "KUBERNETES_EXEC_INFO": request},
        cwd="/",
        start_new_session=True,
    )
    try:
        code = process.wait(limits.KUBE_PLUGIN_SECONDS)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise BadKubeconfig(f"its exec plugin did not finish within {limits.KUBE_PLUGIN_SECONDS:g}s") from None
    if code:
        raise BadKubeconfig(f"its exec plugin failed with status {code}; run kubectl on the host to see why")
    try:
        status = msgspec.json.decode(os.pread(output, limits.KUBECONFIG_BYTES, 0), type=_ExecCredential).status
    except (msgspec.MsgspecError, UnicodeError):
        status = _Status()
    if not (status.token or status.client_key_data):
        raise BadKubeconfig("its exec plugin did not print an ExecCredential with a token or a certificate")
    return status
