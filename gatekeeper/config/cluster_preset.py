"""The part of the `kubernetes` preset that its file cannot hold: the server and the credential of a context."""

import os
import re
import shlex
from collections.abc import Mapping
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlsplit

from msgspec.structs import replace

from gatekeeper.config import presets
from gatekeeper.config.presets import BadUse
from gatekeeper.policy import addresses, schema, values
from gatekeeper.policy.cluster_schema import Cluster, KubeContext
from gatekeeper.policy.inspectors.kubernetes import SENSITIVE, check_resource
from gatekeeper.policy.model import Request
from gatekeeper.policy.names import LOCALHOST, is_address, is_loopback, join_authority
from gatekeeper.policy.patterns.hosts import canonical_range

# A sandbox's loopback is its own, so it reaches a server on the host's by this name.
LOOPBACK_NAME = "kubernetes.internal"

_WHERE_CLUSTERS_ARE = (*map(str, addresses.CLUSTER_RANGES), "127.0.0.0/8", "::1/128")
_NAMESPACE = re.compile(r"(?:[a-z0-9*-]|\$\{labels\.[^}]+\})+")


def expand(
    file: Path, use: schema.Preset, prefix: str, folder: Path, known: Mapping[str, schema.Credential]
) -> tuple[list[schema.Rule], dict[str, schema.Credential]]:
    """The rules for one use of any preset, and any credential that it adds to the `known` ones. Raises BadUse."""
    if not (presets.is_built_in(file) and file.stem == "kubernetes"):
        return presets.expand(file, use, prefix), {}
    _check(use.parameters)
    server, name = _one(use, "server"), _one(use, "context")
    source, namespace = None, "default"
    if use.credential:
        if server is None or name or use.parameters.get("kubeconfig"):
            raise BadUse("a credential of your own needs `server`, and no `kubeconfig` or `context`", "credential")
    elif server and not name:
        raise BadUse("the parameter 'server' needs 'context', or a credential", "with", "server")
    else:
        source, namespace = _source(use, folder, name, server)
        server, name = source.server, source.context
    target = _target(server, may_have_path=source is not None)
    host, reach = _reach(target)

    credential, added = use.credential, {}
    if source is not None:
        spec = schema.Credential(f"file:{source.files[0]}", (host,), (target.port,), "kubeconfig", kubeconfig=source)
        credential = next((key for key, other in known.items() if other == spec), None)
        if credential is None:
            credential = prefix.removeprefix("--preset ")
            added[credential] = spec
    namespaces = use.parameters.get("namespaces") or (namespace,)
    given = {**use.parameters, "server": (host,), "namespaces": namespaces}
    rules = presets.expand(file, replace(use, parameters=given, credential=credential), prefix)

    if not any(re.fullmatch(re.escape(each).replace(r"\*", ".*"), namespace) for each in namespaces):
        namespace = next((each for each in namespaces if "*" not in each), namespace)
    cluster = Cluster(name or host, f"https://{join_authority(host, target.port)}", namespace)
    for index, rule in enumerate(rules):
        rules[index] = rule = replace(rule, ports=(target.port,), cluster=cluster)
        if rule.action != "deny":
            private = rule.private + reach.private
            rules[index] = replace(rule, connect_to=reach.connect_to, private=private)
    return rules, added


def _check(parameters: Mapping[str, tuple[str, ...]]) -> None:
    """A misspelt resource under `ask` would let through what `write` allows."""
    for key in ("write", "ask", "cluster_resources"):
        for text in parameters.get(key, ()):
            if text != "*" and (wrong := check_resource(text, "whole")):
                cure = f"write {wrong.meant}" if wrong.meant else "list each, or write * alone"
                raise BadUse(f"the parameter '{key}' cannot be '{text}'; {cure}", "with", key)
            if key == "write" and text in SENSITIVE:
                raise BadUse(f"changing {text} gives access to more; list it under 'write_sensitive'", "with", key)
            if key == "cluster_resources" and text == "secrets":
                raise BadUse("Secrets are read only with the parameter 'secrets'", "with", key)
    for text in parameters.get("namespaces", ()):
        if not _NAMESPACE.fullmatch(text):
            cause = f"'{text}' is not a namespace: use lower-case letters, digits, - and *"
            raise BadUse(cause, "with", "namespaces")


def _one(use: schema.Preset, key: str) -> str | None:
    if len(found := use.parameters.get(key, ())) > 1:
        raise BadUse(f"the parameter '{key}' takes one value; use the preset once for each", "with", key)
    return found[0] if found else None


def _files(use: schema.Preset, folder: Path) -> tuple[str, ...]:
    from gatekeeper.config.discovery.machine import Machine  # slow to import

    home = Machine.of_caller().home
    if written := use.parameters.get("kubeconfig"):
        return tuple(str((home / text[2:] if text[:2] == "~/" else folder / text).absolute()) for text in written)
    listed = [str(Path(text).absolute()) for text in os.environ.get("KUBECONFIG", "").split(":") if text]
    return tuple(dict.fromkeys(listed or [str(home / ".kube/config")]))


def _source(use: schema.Preset, folder: Path, name: str | None, server: str | None) -> tuple[KubeContext, str]:
    """The context and its namespace. With `server` the files may be absent, as where rules are only tested."""
    from gatekeeper.config import kubeconfig  # slow to import

    files = listed = _files(use, folder)
    if not use.parameters.get("kubeconfig"):
        files = tuple(filter(os.path.exists, listed)) or listed[:1]  # kubectl passes over the others
    if server and name and not any(map(os.path.exists, files)):
        return KubeContext(files, name, server.rstrip("/")), "default"
    try:
        context = kubeconfig.read(files, name)
    except kubeconfig.BadKubeconfig as error:
        raise BadUse(str(error)) from None
    plugin = context.user.exec
    program = "exec:" + shlex.join([plugin.command, *(plugin.args or ())]) if plugin else None
    pinned = (server or context.server).rstrip("/")
    code = (*listed, *plugin.paths) if plugin else tuple(file for file in listed if file not in files)
    source = KubeContext(files, context.name, pinned, context.secret_files, context.public_files, program, code)
    return source, context.namespace


def _target(server: str, *, may_have_path: bool) -> Request:
    try:
        parts = urlsplit(values.service_url(server))
    except ValueError as error:
        raise BadUse(f"the cluster's server: {error}") from None
    if parts.scheme != "https" or parts.query or (parts.path.strip("/") and not may_have_path):
        raise BadUse("the cluster's server must be a URL such as https://cluster.corp.test:6443")
    return Request.to("GET", server)


def _reach(target: Request) -> tuple[str, schema.Rule]:
    """The host that a sandbox names, and a rule with the keys that lead there."""
    host, rule = target.host, schema.Rule("", ())
    if is_address(host) and ip_address(host).is_unspecified:  # as k3d writes it
        host = LOCALHOST
    if is_loopback(host):
        return LOOPBACK_NAME, replace(rule, connect_to=join_authority(host))
    return host, replace(rule, private=(canonical_range(host),) if is_address(host) else _WHERE_CLUSTERS_ARE)
