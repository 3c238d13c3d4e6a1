"""Reading one context from a user's kubeconfig files, as kubectl does. No message quotes a secret."""

import base64
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import yaml
from msgspec import Struct, field
from msgspec.structs import replace

from gatekeeper.config import document
from gatekeeper.config.problems import hint
from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.core.text import printable

_KEPT_TYPES = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:bool", "tag:yaml.org,2002:merge")


class BadKubeconfig(GatekeeperError):
    """A kubeconfig cannot be used."""

    def __init__(self, cause: str) -> None:
        super().__init__(printable(cause))


class _Loader(yaml.SafeLoader):
    """Leaves a name such as `2027` or `1.30` as text."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [each for each in found if each[0] in _KEPT_TYPES]
        for first, found in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


class _Variable(Struct, frozen=True):
    """One variable for an exec plugin."""

    name: str
    value: str | bool | None = None


class Plugin(Struct, frozen=True, rename="camel"):
    """A user's `exec`."""

    command: str
    api_version: str
    args: tuple[str, ...] | None = None
    env: tuple[_Variable, ...] | None = None
    provide_cluster_info: bool | None = None
    interactive_mode: str | None = None

    @property
    def paths(self) -> tuple[str, ...]:
        """The absolute paths in its arguments and variables, as in `--config=/a` or `PYTHONPATH: /a:/b`."""
        texts = (*(self.args or ()), *(each.value for each in self.env or () if isinstance(each.value, str)))
        return tuple(part for text in texts for part in re.split("[=:](?!//)", text) if part.startswith("/"))


class _Extension(Struct, frozen=True):
    """One of a cluster's `extensions`."""

    name: str
    extension: Any = None


class ClusterEntry(Struct, frozen=True, rename="kebab"):
    """A `cluster`."""

    server: str | None = None
    tls_server_name: str | None = None
    certificate_authority: str | None = None
    certificate_authority_data: str | None = None
    insecure_skip_tls_verify: bool | None = None
    proxy_url: str | None = None
    extensions: tuple[_Extension, ...] | None = None


class UserEntry(Struct, frozen=True, rename="kebab"):
    """A `user`."""

    token: str | None = None
    token_file: str | None = field(default=None, name="tokenFile")
    client_certificate: str | None = None
    client_certificate_data: str | None = None
    client_key: str | None = None
    client_key_data: str | None = None
    exec: Plugin | None = None
    as_user: str | None = field(default=None, name="as")
    as_uid: str | None = None
    as_groups: tuple[str, ...] | None = None
    as_user_extra: dict[str, Any] | None = None
    auth_provider: Any = None


class _ContextEntry(Struct, frozen=True):
    """A `context`."""

    cluster: str | None = None
    user: str | None = None
    namespace: str | None = None


class _Named(Struct, frozen=True):
    """An item of `clusters`, `users` or `contexts`."""

    name: str
    cluster: ClusterEntry | None = None
    user: UserEntry | None = None
    context: _ContextEntry | None = None


class _File(Struct, frozen=True, rename="kebab"):
    """A whole kubeconfig."""

    current_context: str | None = None
    clusters: tuple[_Named, ...] | None = None
    users: tuple[_Named, ...] | None = None
    contexts: tuple[_Named, ...] | None = None


class Context(NamedTuple):
    """A context, with every path made absolute."""

    name: str
    server: str
    namespace: str
    cluster: ClusterEntry
    user: UserEntry

    @property
    def secret_files(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.user.client_key, self.user.token_file)))

    @property
    def public_files(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.user.client_certificate, self.cluster.certificate_authority)))


def read(files: Sequence[str], name: str | None) -> Context:
    """The named context, or else the current one. Of two entries with one name, the first file's counts."""
    parsed = [(Path(file), _parsed(Path(file))) for file in files]
    name = name or next((each.current_context for _, each in parsed if each.current_context), None)
    if not any(each.contexts for _, each in parsed):
        raise BadKubeconfig(f"{files[0]} has no contexts")
    if name is None:
        raise BadKubeconfig(f"{files[0]} has no current-context; give the parameter `context`")

    def entry(section: str, wanted: str | None) -> tuple[Path, _Named]:
        listed = [(file, item) for file, each in parsed for item in getattr(each, section) or ()]
        if not (found := [pair for pair in listed if pair[1].name == wanted]):
            names = [item.name for _, item in listed]
            cure = hint(wanted or "", names, f"it has {', '.join(names[:20]) or 'none'}")
            raise BadKubeconfig(f"{files[0]} has no {section.removesuffix('s')} '{wanted or ''}'; {cure}")
        if len(found) > 1 and found[0][0] == found[1][0]:
            raise BadKubeconfig(f"{found[0][0]} has two {section} named '{wanted}'")
        return found[0][0].parent, found[0][1]

    context = entry("contexts", name)[1].context or _ContextEntry()
    folder, item = entry("clusters", context.cluster)
    cluster = _anchored(item.cluster or ClusterEntry(), folder, "certificate_authority")
    folder, item = entry("users", context.user)
    user = _anchored(item.user or UserEntry(), folder, "token_file", "client_certificate", "client_key")
    if user.exec and "/" in user.exec.command:
        user = replace(user, exec=_anchored(user.exec, folder, "command"))
    if cause := _unsupported(cluster, user):
        raise BadKubeconfig(f"the context '{name}' {cause}")
    return Context(name, (cluster.server or "").rstrip("/"), context.namespace or "default", cluster, user)


def content(data: str | None, path: str | None) -> bytes:
    """What a pair of keys such as `client-key-data` and `client-key` gives."""
    if data:
        return base64.b64decode("".join(data.split()), validate=True)
    return _bytes_of(Path(path)) if path else b""


def _unsupported(cluster: ClusterEntry, user: UserEntry) -> str | None:
    has_certificate = bool(user.client_certificate or user.client_certificate_data)
    for key, data in {
        "certificate-authority-data": cluster.certificate_authority_data,
        "client-certificate-data": user.client_certificate_data,
        "client-key-data": user.client_key_data,
    }.items():
        try:
            content(data, None)
        except ValueError:
            return f"has a {key} that is not base64"
    if not (cluster.server or "").lower().startswith("https://"):
        return "has no server that starts with https://, and a credential is sent only over TLS"
    if cluster.insecure_skip_tls_verify:
        return "has insecure-skip-tls-verify, and a credential goes only to a verified server; give the cluster's CA"
    if cluster.proxy_url:
        return "has a proxy-url; use a context without one, and set `upstream.proxy`"
    if user.auth_provider or user.as_user_extra:
        return "has auth-provider or as-user-extra, which are not supported; use an exec plugin"
    if user.exec and user.exec.interactive_mode == "Always":
        return "has an exec plugin that needs a terminal, which the daemon does not have"
    if has_certificate != bool(user.client_key or user.client_key_data):
        return "needs both a client certificate and its key"
    if not (has_certificate or user.token or user.token_file or user.exec):
        return "has no token, client certificate or exec plugin"
    return None


def _anchored[T: Struct](entry: T, folder: Path, *keys: str) -> T:
    return replace(entry, **{key: os.path.normpath(folder / path) for key in keys if (path := getattr(entry, key))})


def _bytes_of(path: Path) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise BadKubeconfig(f"{path} is not a regular file")
        with path.open("rb") as file:
            data = file.read(limits.KUBECONFIG_BYTES + 1)
    except OSError as error:
        raise BadKubeconfig(f"cannot read {path}: {error.strerror}") from None
    if len(data) > limits.KUBECONFIG_BYTES:
        raise BadKubeconfig(f"{path} is larger than {limits.KUBECONFIG_BYTES // limits.MIB} MiB")
    return data


def _parsed(path: Path) -> _File:
    try:
        data = _bytes_of(path)
        document.check_bounds(data)
        documents = [each for each in yaml.load_all(data, _Loader) if each is not None]
        if len(documents) > 1:
            raise BadKubeconfig(f"{path} has several YAML documents; give each kubeconfig a file of its own")
        return msgspec.convert(documents[0] if documents else {}, _File)
    except document.Problem as problem:
        raise BadKubeconfig(f"{path}:{problem.line}: {problem.cause}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise BadKubeconfig(f"{path}:{line}: this is not valid YAML; check its indentation, tabs and quotes") from None
    except yaml.YAMLError:
        raise BadKubeconfig(f"{path} is not text in UTF-8, or has a control character") from None
    except (msgspec.ValidationError, RecursionError) as error:
        raise BadKubeconfig(f"{path} is not a kubeconfig: {error}") from None
