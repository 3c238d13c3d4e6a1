"""Mistakes in the rules and credentials for PostgreSQL that involve more than one key."""

import re
from collections.abc import Iterator

from gatekeeper.config.problems import Findings
from gatekeeper.policy import logins, schema
from gatekeeper.policy.rules.rule import Rule

_FOR_HTTP = ("methods", "paths", "git", "tls", "allow_body", "websocket", "http2", "pull_requests", "packages")
_FOR_HTTP_CREDENTIALS = ("keep_cookies", "strip_headers", "strip_parameters")
_PASSWORD = re.compile(r"://[^/:]*:([^@]+)@|\bpassword *= *([^\s&;]+)", re.IGNORECASE)


def check_postgres_rule(rule: Rule, config: schema.Config) -> Iterator[tuple[str, str]]:
    spec, credential = rule.spec, config.credentials.get(rule.spec.credential or "")
    if spec.protocol != "postgres":
        if rule.reads_login:
            yield "when", "only a rule with `protocol: postgres` can read `postgres`"
        if credential is not None and credential.type == "postgres":
            yield "credential", "a credential with `type: postgres` needs a rule with `protocol: postgres`"
        return
    if unfit := [key for key in _FOR_HTTP if getattr(spec, key)]:
        yield from ((key, "a rule for PostgreSQL sees no HTTP request, so this cannot apply") for key in unfit)
    elif not rule.can_judge_login:
        yield (
            "when",
            "a rule for PostgreSQL can read only `postgres`, `sandbox`, `now`, and the request's host and port",
        )
    if rule.counts_models:
        yield "budget", "a rule for PostgreSQL sees no call to a model, so `tokens` and `usd` cannot apply"
    if rule.is_postgres and spec.credential is None:
        yield "protocol", "needs a `credential`; for a client that has a password of its own, use `protocol: tcp`"
    elif rule.is_postgres and credential is not None and credential.type != "postgres":
        yield "credential", f"'{spec.credential}' needs `type: postgres` to be used by a rule for PostgreSQL"


def check_postgres_credentials(config: schema.Config) -> Findings:
    for name, spec in config.credentials.items():
        if spec.type == "postgres":
            yield from ((("credentials", name, key), cause) for key, cause in _check_credential(spec))


def _check_credential(spec: schema.Credential) -> Iterator[tuple[str, str]]:
    if spec.username is not None and (problem := logins.name_problem(spec.username)):
        yield "username", problem
    for key in _FOR_HTTP_CREDENTIALS:
        if getattr(spec, key):
            yield key, "applies only to a credential for HTTP"
    if (spec.env or "").endswith(("_URL", "_URI", "_DSN")) and spec.placeholder is None:
        url = f"postgresql://{spec.username}@{spec.hosts[0]}/DATABASE"
        yield "env", f"would hold a password alone; give the whole URL, as in `placeholder: {url}`"
    if any("placeholder" not in "".join(found).lower() for found in _PASSWORD.findall(spec.placeholder or "")):
        yield (
            "placeholder",
            "has a password, which the sandbox would see; leave it out, or write `gk-placeholder` there",
        )
