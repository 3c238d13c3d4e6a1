"""One try of a request that needs approval: what a grant binds of it, and what its approver is shown."""

import hashlib
import re
from typing import NamedTuple

from msgspec.structs import replace

from gatekeeper.approvals.store.approvals import readable
from gatekeeper.core import limits
from gatekeeper.ipc.body_transfer import received
from gatekeeper.ipc.messages.traffic import Ask
from gatekeeper.policy import grants, retries, schema
from gatekeeper.policy.approval import BodyKind, Subject
from gatekeeper.policy.inspectors import Covered, Unreadable
from gatekeeper.policy.logins import Login
from gatekeeper.policy.model import Refused, Request, refusal
from gatekeeper.policy.rules.rule import Rule

_FORM = re.compile(rb"""(?i:multipart/form-data; ?boundary=)("?)([\w'()+,./:=?-]{16,70})\1""")
_MARK = b"\0boundary\0"


class Submission(NamedTuple):
    """A request or a connection as control has read it. `fingerprint` is empty if the body has not been read."""

    fingerprint: str
    request: Request | None
    body: Covered | None = None
    kind: BodyKind = "bytes"
    as_bytes: "Submission | None" = None  # as format 1 held a multipart form, or an MCP call that no rule read
    login: Login | None = None

    def may_repeat(self, subject: Subject) -> bool:
        """Whether it may have the same method, URL and body as an approval's request."""
        if (subject.method, subject.url) != ((self.request.method, self.request.url) if self.request else (None, None)):
            return False
        if self.body is None:
            return self.login == subject.login
        # The digest that is kept of a multipart form covers its boundary, so two such forms are compared by size.
        labels = (value.encode("latin-1") for name, value in subject.headers if name.lower() == "content-type")
        if any(map(_FORM.fullmatch, labels)) and subject.body_bytes == len(self.body.content):
            return True
        return any(each and each.body and each.body.digest == subject.body_sha256 for each in (self, self.as_bytes))

    def added_to(self, subject: Subject) -> Subject:
        """The subject, with the fields that describe this request."""
        request, body = self.request, self.body
        if self.login is not None:
            return replace(subject, database=self.login.database, role=self.login.user)
        if request is None or body is None:
            return subject
        subject = replace(subject, repository=body.repository)
        text = readable(subject, body.content) or b""
        return replace(
            subject,
            method=request.method,
            url=request.url,
            headers=[(name.decode("latin-1"), value.decode("latin-1")) for name, value in request.headers],
            upgrade=request.upgrade,
            body_kind=self.kind,
            body_bytes=len(text),
            body_sha256=body.digest,
            body_preview=text[: limits.PREVIEW_BYTES].decode(errors="backslashreplace"),
            body_cut=len(text) > limits.PREVIEW_BYTES,
            stored_sha256=hashlib.sha256(body.content).hexdigest(),
        )


async def read_submission(ask: Ask, rules: list[Rule], settings: schema.Approvals) -> Submission:
    """Receives the body, and works out the fingerprint from the bytes that will be stored. Raises Refused."""
    request, kind, ignored = ask.request, ask.body_kind, settings.ignore_headers
    if ask.login is not None:
        return Submission(grants.login_fingerprint(ask.host, ask.port, ask.login), None, login=ask.login)
    if request is None:
        return Submission(grants.connection_fingerprint(ask.host, ask.port), None)
    if ask.standing_only:
        return Submission("", request)
    if kind != "bytes" and not any(kind in rule.body_parts for rule in rules):
        raise Refused(refusal("no rule that asks about this reads its body in that way"))
    most = limits.GIT_COMMAND_BYTES if kind == "push" else settings.max_body
    if len(ask.body) + ask.rest_bytes > most:
        raise Refused(refusal(f"a body that needs approval may be at most {most} bytes"))
    content = ask.body + (b"" if ask.rest is None else await received(ask.rest, ask.rest_bytes))
    submission = _read_as(kind, request, content, ignored)
    if kind == "bytes" and retries.is_mcp_call(request, content):
        return _read_as("mcp", request, content, ignored)._replace(as_bytes=submission)
    if kind == "bytes" and (fingerprint := _form_fingerprint(_without_length(request), content, ignored)):
        return submission._replace(fingerprint=fingerprint, request=_without_length(request), as_bytes=submission)
    return submission


def _read_as(kind: BodyKind, request: Request, content: bytes, ignored: tuple[str, ...]) -> Submission:
    if kind != "bytes":
        request = _without_length(request)
    try:
        body = retries.covered_body(kind, request, content)
    except Unreadable as error:
        raise Refused(refusal(str(error))) from None
    return Submission(grants.request_fingerprint(request, f"{kind}:{body.digest}", ignored), request, body, kind)


def _form_fingerprint(request: Request, body: bytes, ignored: tuple[str, ...]) -> str | None:
    """The fingerprint of a multipart form apart from its boundary, which a client picks anew for each try.

    None for any other body, and for a boundary too short to be a random one.
    """
    labels = [value for name, value in request.headers if name.lower() == b"content-type"]
    label = _FORM.fullmatch(labels[0]) if len(labels) == 1 else None
    if label is None or _MARK in body:
        return None
    headers = [(name, _MARK if name.lower() == b"content-type" else value) for name, value in request.headers]
    digest = hashlib.sha256(body.replace(b"--" + label[2], _MARK)).hexdigest()
    return grants.request_fingerprint(replace(request, headers=headers), f"form:{digest}", ignored)


def _without_length(request: Request) -> Request:
    """The request without Content-Length, for a body whose length may differ from one try to the next."""
    return replace(request, headers=[header for header in request.headers if header[0].lower() != b"content-length"])
