"""Mistakes in `credentials` and `vault` that involve more than one key."""

import re
from collections.abc import Iterator

from gatekeeper.config.problems import Findings
from gatekeeper.core import limits
from gatekeeper.policy import schema

# For each type, the keys that it needs and those that it may have.
_KEYS = {
    "header": (("header",), ("prefix",)),
    "substitute": ((), ("header", "prefix", "headers")),
    "basic": ((), ("username",)),
    "postgres": (("username",), ()),
    "query": (("parameter",), ()),
    "path": (("paths",), ()),
    "oauth2": (
        (),
        ("grant", "token_url", "client_id", "client_secret", "client_auth", "subject", "scopes", "token_parameters"),
    ),
    "github_app": (("app_id", "installation_id"), ("api_url", "repositories", "permissions")),
    "client_certificate": ((), ("certificate", "ca")),
    "aws_sigv4": ((), ("access_key_id", "session_token", "region", "service")),
}
# For each grant of `oauth2`, the keys that it needs and those that it cannot have.
_GRANT_KEYS = {
    "client_credentials": (("token_url", "client_id"), ("client_secret", "subject")),
    "refresh_token": (("token_url", "client_id"), ("subject",)),
    "google_service_account": (("scopes",), ("client_id", "client_secret", "client_auth")),
}
_OWN_PARAMETERS = {"refresh_token": "refresh_token", "google_service_account": "assertion"}
_GITHUB_REPOSITORIES = 500
_SHORTEST_PLACEHOLDER = 8


def check_credentials(config: schema.Config) -> Findings:
    for name, credential in config.credentials.items():
        for key, cause in (*_check_type(credential), *_check_binding(credential), *_check_sources(credential, config)):
            yield ("credentials", name, key), cause
    if config.vault is not None and (config.vault.token is None) == (config.vault.approle is None):
        yield ("vault",), "give either `token` or `approle`"


def _check_type(credential: schema.Credential) -> Iterator[tuple[str, str]]:
    needed, optional = _KEYS.get(credential.type, ((), ()))
    for key in dict.fromkeys(key for groups in _KEYS.values() for group in groups for key in group):
        given = getattr(credential, key) not in (None, (), {})
        if given and key not in (*needed, *optional):
            kinds = (f"`type: {kind}`" for kind, groups in _KEYS.items() if any(key in group for group in groups))
            yield key, f"applies only with {' or '.join(kinds)}"
        elif not given and key in needed:
            yield "type", f"`type: {credential.type}` needs `{key}`"
    if credential.type == "kubeconfig" and credential.kubeconfig is None:
        yield "type", "only the `kubernetes` preset makes such a credential; use that"
    if credential.type == "oauth2":
        yield from _check_grant(credential)
    if credential.type == "substitute" and credential.prefix is not None and credential.header is None:
        yield "prefix", "needs `header`"
    if credential.type == "basic" and ":" in (credential.username or ""):
        yield "username", "a user name for basic authentication cannot contain ':'"
    if credential.permissions == {}:
        yield "permissions", "is empty, which GitHub would take to mean all of the installation's"
    repositories = credential.repositories or ()
    if len(repositories) > _GITHUB_REPOSITORIES:
        yield "repositories", f"GitHub takes at most {_GITHUB_REPOSITORIES}"
    if len({name.partition("/")[0].lower() for name in repositories if "/" in name}) > 1:
        yield "repositories", "an installation has one owner; give each owner a credential of its own"
    if credential.session_token is not None and credential.access_key_id is None:
        yield "session_token", "needs `access_key_id`"


def _check_grant(credential: schema.Credential) -> Iterator[tuple[str, str]]:
    grant = credential.grant or "client_credentials"
    needed, unfit = _GRANT_KEYS[grant]
    owner = "grant" if credential.grant else "type"
    for key in needed:
        if not getattr(credential, key):
            yield owner, f"`{owner}: {getattr(credential, owner)}` needs `{key}`"
    for key in unfit:
        if getattr(credential, key):
            grants = " or ".join(f"`grant: {name}`" for name, keys in _GRANT_KEYS.items() if key not in keys[1])
            hint = (
                "; here `from` is the client's secret"
                if (key, grant) == ("client_secret", "client_credentials")
                else ""
            )
            yield key, f"applies only with {grants}{hint}"
    if grant == "refresh_token" and credential.client_auth and not credential.client_secret:
        yield "client_auth", "needs `client_secret`"
    own = {"grant_type", "client_id", "client_secret", "scope", _OWN_PARAMETERS.get(grant)}
    for key in credential.token_parameters.keys() & own:
        yield "token_parameters", f"'{key}' is set by gatekeeper"


def _check_binding(credential: schema.Credential) -> Iterator[tuple[str, str]]:
    if credential.env is None and credential.type != "aws_sigv4":
        if credential.placeholder is not None:
            yield "placeholder", "needs `env`, the variable that carries it into the sandbox"
        if credential.type in ("substitute", "path"):
            yield "type", f"`type: {credential.type}` needs `env`, the variable that carries its placeholder"
    if credential.type == "path" and not re.fullmatch(r"[\w.~:@=,+-]*", credential.placeholder or "", re.ASCII):
        yield "placeholder", "must fit in one segment of a path: use letters, digits and _ . ~ : @ = , + -"
    if credential.placeholder is not None and len(credential.placeholder) < _SHORTEST_PLACEHOLDER:
        yield "placeholder", f"needs {_SHORTEST_PLACEHOLDER} characters or more, or it would turn up by chance"
    named = {name.lower() for name in (credential.header, *credential.headers, *credential.strip_headers) if name}
    if credential.keep_cookies and "cookie" in named:
        yield "keep_cookies", "has no effect, since the credential names the whole Cookie header"
    if "*" in credential.hosts:
        yield "hosts", "'*' would let the sandbox send the credential to a server of its own; list the hosts"


def _check_sources(credential: schema.Credential, config: schema.Config) -> Iterator[tuple[str, str]]:
    sources = credential.sources()
    for key, source in sources.items():
        if source.kind == "vault" and config.vault is None:
            yield key, "needs a `vault` section, with its `address`"
    kinds = {source.kind for source in sources.values()}
    if credential.cache is not None and kinds.isdisjoint(("exec", "vault")):
        yield "cache", "applies only to an `exec:` or `vault:` source"
    if credential.timeout is not None and "exec" not in kinds:
        yield "timeout", "applies only to an `exec:` source"
    if (credential.timeout or 0) > limits.LONGEST_COMMAND_SECONDS:
        yield "timeout", f"may be at most {limits.LONGEST_COMMAND_SECONDS:g}s"
