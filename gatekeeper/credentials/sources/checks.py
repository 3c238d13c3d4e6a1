"""Mistakes in the secrets and CA files that a configuration names. Unlike the other checks, these read them."""

import ssl
from pathlib import Path

from gatekeeper.config.problems import Findings
from gatekeeper.credentials.sources import files, forms, mistakes, service_accounts
from gatekeeper.credentials.sources.commands import Command
from gatekeeper.pki import trust
from gatekeeper.policy import schema


def check_sources(config: schema.Config) -> Findings:
    for index, name in enumerate(config.upstream.ca_files):
        if cause := ca_file_problem(name):
            yield ("upstream", "ca_files", index), cause
    for key, source in config.sources().items():
        if cause := source_problem(config, key, source):
            yield key, cause


def ca_file_problem(name: str) -> str | None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata="".join(trust.certificates_in(Path(name))))
    except (ssl.SSLError, ValueError):
        return f"{name} does not hold PEM certificates"
    except OSError as error:
        return f"cannot read {name}: {error.strerror}"
    return None


def source_problem(config: schema.Config, key: schema.SourceKey, source: schema.Source) -> str | None:
    """What can be told without running a command or calling a service."""
    try:
        if key[0] == "credentials" and (context := config.credentials[str(key[1])].kubeconfig):
            from gatekeeper.credentials.sources import kube_login  # slow to import

            kube_login.check(context)
        elif source.kind == "exec":
            Command(source.text).program()
        elif source.kind != "vault":
            secret = files.read_from(files.open_source(source.text))
            check_form(config, key, secret)
    except files.SecretUnavailable as error:
        return f"{'the command' if source.kind == 'exec' else source.text} {error}"
    return None


def _chain(source: str) -> bytes:
    try:
        return files.read_from(files.open_source(source))
    except files.SecretUnavailable as error:
        raise files.SecretUnavailable(f"needs its `certificate`, which {error}") from None


def check_form(config: schema.Config, key: schema.SourceKey, secret: bytes) -> None:
    """Raise SecretUnavailable unless a secret has the form that its key needs."""
    mistakes.check(key, secret, config.credentials[str(key[1])] if key[0] == "credentials" else None)
    match key:
        case ("credentials", str(name), "from") if config.credentials[name].grant == "google_service_account":
            service_accounts.read_key_file(secret)
        case ("credentials", _, "ca"):
            forms.roots(secret)
        case ("credentials", str(name), "from") if config.credentials[name].type == "client_certificate":
            if (chain := config.credentials[name].certificate) is None:
                forms.server_context(secret)
            elif not chain.startswith(("exec:", "vault:")):
                forms.server_context(_chain(chain) + b"\n" + secret)
        case ("daemon", "ca", _):
            forms.authority(secret)
        case ("secret",):
            forms.signing_key(secret)
        case ("web", "tls") | ("notify" | "export", _, "client_certificate"):
            forms.server_context(secret)
        case ("notify", _, "url"):
            forms.webhook_url(secret)
        case ("notify", _, "secret"):
            forms.webhook_key(secret)
        case ("people", _, "password") | ("web", "sso_secret"):
            forms.password(secret)
