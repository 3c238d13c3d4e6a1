"""What `log verify` says of a copy in which nothing is out of place."""

from collections.abc import Iterator

from gatekeeper.audit.proving import Proof, Proven, Span, named
from gatekeeper.core.text import counted


def proof_lines(proof: Proof) -> Iterator[str]:
    if proof.is_whole and proof.missing:
        yield "incomplete: every record in the copy is proven"
    elif proof.is_whole:
        yield "intact: every record in the copy is proven"
    else:
        yield "partly proven: nothing is out of place in what is signed" if proof.has_proven else "nothing is proven"
    if proof.missing:
        yield f"missing: {counted(proof.missing, 'record')} that could not be written"
    for each in proof.chains:
        yield f"{', '.join(each.nodes)}, with the key {each.key}"
        yield from (f"  {line}" for line in _chain_lines(each))
    for key in proof.absent_keys:
        yield f"not proven: the copy has no checkpoint by {key}"
    if proof.first_stray is not None:
        place = f"{proof.first_stray.path}:{proof.first_stray.number}"
        yield f"not proven: {counted(proof.strays, 'line')} that no given key accounts for, from {place}"
    for key, node in proof.other_keys.items():
        yield f"  some name {node} and the key {key}, which was not given"
    if proof.first_torn is not None:
        place = f"{proof.first_torn.path}:{proof.first_torn.number}"
        lines = counted(proof.torn, "line")
        yield f"not proven: {lines} that may have been cut short by a full disk or a crash, from {place}"
    if proof.is_wrapped:
        yield "not checked: the OTLP or syslog fields around each record"


def _chain_lines(found: Proven) -> Iterator[str]:
    if found.proven is not None:
        yield f"proven: {named(found.proven)}, unchanged, complete and in the order of their numbers"
    for span in found.unproven:
        is_start = found.proven is not None and span.last < found.proven.first
        cause = "before the first whole signed range" if is_start else "no checkpoint in the copy covers them whole"
        yield f"not proven: {named(span)}: {cause}"
    if found.first > 1:
        yield f"not in the copy: {named(Span(1, found.first - 1))}"
    yield f"not known: whether there are later records. The last checkpoint is of {found.signed}."
    if found.repeats:
        yield f"left out: {counted(found.repeats, 'exact repeat')}"


def proof_fields(proof: Proof) -> dict[str, object]:
    return {
        "ok": proof.is_whole,
        "chains": [each._asdict() for each in proof.chains],
        "absent_keys": proof.absent_keys,
        "other_keys": proof.other_keys,
        "strays": proof.strays,
        "torn": proof.torn,
        "missing": proof.missing,
        "wrapped": proof.is_wrapped,
    }
