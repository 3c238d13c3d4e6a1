"""An approval, as a terminal shows it."""

from gatekeeper.approval import Approval, timestamp
from gatekeeper.text import clipped, span, visible


def one_line(approval: Approval) -> str:
    subject = approval.read_subject()
    line = f"{approval.id}  {approval.state:<9}  {timestamp(approval.created)}  {subject.principal}  {approval.rule}"
    return visible(f"{line}  {clipped(subject.request_line, 200)}")


def in_full(approval: Approval, body_lines: int | None = None) -> str:
    subject = approval.read_subject()
    facts = {
        "id": approval.id,
        "state": f"{approval.state}, for the whole host" if approval.standing else approval.state,
        "rule": f"{approval.rule}: {subject.why}",
        "credential": approval.credential,
        "sandbox": approval.sandbox,
        "user": subject.user,
        "principal": subject.principal,
        "labels": ", ".join(f"{key}={value}" for key, value in subject.labels.items()),
        "created": timestamp(approval.created),
        "expires": timestamp(approval.expires),
        "allow for": subject.allow_for and f"up to {span(subject.allow_for)}",
        "approver": approval.approver,
        "reason": approval.reason,
    }
    lines = [f"{name:<11}{value}" for name, value in facts.items() if value]
    # Every line of the sandbox's text is marked, so that none can pass for one of the lines above.
    if subject.recent:
        lines += ["", "Just before:", *(f"| {line}" for line in subject.recent[-5:])]
    lines += [
        "",
        "The request:",
        f"| {subject.request_line}",
        *(f"| {name}: {value}" for name, value in subject.headers),
    ]
    if subject.body_bytes:
        whole = subject.body_preview
        shown = whole if body_lines is None else "\n".join(whole[: 100 * body_lines].split("\n")[:body_lines])
        lines += ["|", *(f"| {line}" for line in shown.split("\n")), ""]
        is_cut = subject.body_cut or shown != whole
        if subject.body_kind == "push":
            lines.append("The list of updates is cut here." if is_cut else "Those are all the push's updates.")
        else:
            size = f"{'The body is cut here: it' if is_cut else 'The body'} has {subject.body_bytes} bytes"
            lines.append(f"{size}; SHA-256 {subject.body_sha256}" if subject.body_kind == "bytes" else f"{size}.")
    return "\n".join(map(visible, lines))
