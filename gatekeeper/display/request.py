"""A request's method, destination, target and headers as a person reads them, and who makes it."""

import re

from gatekeeper.core import limits
from gatekeeper.display import forms
from gatekeeper.display.body import view_of
from gatekeeper.display.masking import Mask, NoMask
from gatekeeper.policy.alert import with_sudo
from gatekeeper.policy.approval import Subject
from gatekeeper.policy.inspectors import git
from gatekeeper.policy.names import join_authority

_ROUTINE_NAMES = re.compile(
    r"accept(-.*)?|content-(length|type)|user-agent|cache-control|pragma|sec-.*|x-stainless-.*|amz-sdk-.*|x-amz-date"
    r"|traceparent|tracestate|te|git-protocol"
)
_ROUTINE_CHARACTERS = 200  # a longer value is no routine, whatever its name


def verb_of(subject: Subject) -> str:
    if subject.login is not None:
        return "PostgreSQL login"
    return "git push" if subject.body_kind == "push" else subject.method or "TCP connection"


def destination_of(subject: Subject) -> str:
    secure = subject.url is None or subject.url.startswith("https:")
    usual_port = subject.url is not None and subject.port == (443 if secure else 80)
    return join_authority(subject.host, None if usual_port else subject.port) + ("" if secure else ", unencrypted")


def target_of(url: str, mask: Mask | None = None) -> str:
    """The path and query, in ASCII: here a letter that only looks like another matters."""
    target = "/" + "".join(url.split("/", 3)[3:])
    return (mask or NoMask()).target(target).encode("ascii", "backslashreplace").decode()


def login_of(subject: Subject) -> list[str]:
    """A line each for the role and the database of a login to PostgreSQL, in ASCII as a target is."""
    named = (("role", subject.role), ("database", subject.database))
    return [f"{key}: {name}".encode("ascii", "backslashreplace").decode() for key, name in named if name is not None]


def query_of(url: str) -> list[str]:
    """A line for each parameter, decoded."""
    query = url.partition("?")[2]
    return forms.fields(query, NoMask()) if query else []


def headers_of(subject: Subject, mask: Mask | None = None) -> list[tuple[str, str]]:
    mask = mask or NoMask()
    return [(name, mask.header(name, _decoded(value))) for name, value in subject.headers]


def is_routine(name: str, value: str) -> bool:
    """Whether most clients send such a header."""
    return bool(_ROUTINE_NAMES.fullmatch(name.lower())) and len(value) <= _ROUTINE_CHARACTERS


def headline_of(subject: Subject) -> str | None:
    """What a push or an MCP call does, in one line."""
    may_be_push = subject.body_kind == "push" or (subject.url or "").endswith(git.PUSH)
    if not may_be_push and '"tools/call"' not in subject.body_preview:
        return None
    return view_of(subject, None, most=limits.PREVIEW_BYTES).headline


def on_behalf_of(subject: Subject) -> str:
    return acting(subject.principal, with_sudo(subject.user, subject.sudo_user))


def acting(principal: str, user: str) -> str:
    return user if user == principal or user.startswith(f"{principal} (") else f"{principal} (as {user})"


def listed(labels: dict[str, str]) -> str:
    return ", ".join(f"{key}={value}" for key, value in labels.items())


def _decoded(value: str) -> str:
    """A header's value as text. It is stored with one character for each byte."""
    return value.encode("latin-1", "backslashreplace").decode(errors="backslashreplace")
