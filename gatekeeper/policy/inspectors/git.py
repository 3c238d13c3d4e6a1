"""git's smart HTTP protocol (gitprotocol-http and gitprotocol-pack): what a request is for, and how to refuse it."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import ClassVar, NamedTuple
from urllib.parse import unquote

import msgspec

from gatekeeper.core import limits
from gatekeeper.core.pacing import paced, pause
from gatekeeper.policy.inspectors import (
    NO_ITEM,
    Body,
    BodyNeeded,
    Covered,
    Facts,
    Inspector,
    Item,
    Recorded,
    Refusal,
    Unreadable,
    is_packed,
)
from gatekeeper.policy.inspectors.variable import Extent, Misspelling, Variable, no_wildcard, one_of
from gatekeeper.policy.model import Request

FETCH, PUSH = "git-upload-pack", "git-receive-pack"
PUSH_REQUEST = "application/x-git-receive-pack-request"
PUSH_VARIABLES = frozenset({"git.updates", "git.options"})
# A rule's `git` key is matched against these two, which stand among the facts beside CEL's variables.
TARGET, REF = "git target", "git ref"

_DISCOVERIES = {f"service={FETCH}": FETCH, f"service={PUSH}": PUSH}  # by query
_EXACT = re.compile(rf"/(.+?)(?:/?\.git)?/(?:info/refs|({FETCH}|{PUSH}))", re.DOTALL)
# What a forgiving router might take for one of those.
_LOOSE = re.compile(rf"/(?:(info/refs)|{FETCH}|{PUSH})(?:\.[^/]*)?/?\Z", re.IGNORECASE)
# The dumb protocol, `git archive --remote` and Git LFS.
_OTHER_FETCH = re.compile(
    r"(?:/?\.git)?/(?:info/lfs/|(?:info/refs|git-upload-archive|objects/"
    r"(?:info/(?:packs|alternates|http-alternates)|pack/pack-[^/]+|[0-9a-f]{2}/[0-9a-f]{38,62}))/?\Z)",
    re.IGNORECASE,
)
_COMMAND = re.compile(r"([0-9a-f]{40}|[0-9a-f]{64}) ([0-9a-f]{40}|[0-9a-f]{64}) (refs/.+)", re.DOTALL)
_SHALLOW = re.compile(r"shallow [0-9a-f]{40}(?:[0-9a-f]{24})?")
_BAD_REF = re.compile(r"[\x00-\x20\x7f~^:?*\[\\]|\.\.|@\{|//|/\.|\.lock(?:/|\Z)|[/.]\Z")  # git-check-ref-format
_LENGTH = re.compile(rb"[0-9a-fA-F]{4}")
_LONGEST_LINE = 65520
_FLUSH = b"0000"
_REF_COST = 512  # matching one ref takes about as long as this many bytes of a body
_REF_FOLDER = re.compile(
    r"(?i:/?refs?/(?:(tags?)|heads?|branch(?:es)?|remotes/origin(?=/[^*]+\Z))|(tags)|heads|origin)/"
)
_SERVICE_SYNONYMS = {
    **dict.fromkeys(("push", "receive-pack"), PUSH),
    **dict.fromkeys(("fetch", "clone", "pull", "upload-pack"), FETCH),
}


class Target(NamedTuple):
    """The repository and service that a request is for. A discovery only lists the refs."""

    repository: str
    service: str
    is_discovery: bool

    @property
    def may_update(self) -> bool:
        return self.service == PUSH and not self.is_discovery

    @property
    def facts(self) -> Facts:
        return {"git.repository": self.repository, "git.service": self.service, TARGET: self}


class Update(NamedTuple):
    """One ref of a push, with its commit ids before and after."""

    ref: str
    old: str
    new: str


class Push(NamedTuple):
    """The commands of a push. With no updates, it is the probe that git sends ahead of a large push."""

    updates: tuple[Update, ...]
    options: tuple[str, ...]
    capabilities: frozenset[str]

    @property
    def has_pack(self) -> bool:
        return any(update.new.strip("0") for update in self.updates)


def meant_ref(text: str) -> str:
    """The whole name of the ref that a text stands for."""
    text = text.removeprefix("+")
    if folder := _REF_FOLDER.match(text):
        return f"refs/{'tags' if folder[1] or folder[2] else 'heads'}/{text[folder.end() :]}"
    if re.fullmatch(r"refs/(?!stash\Z)[^/*$]+", text):
        return f"refs/heads/{text.removeprefix('refs/')}"
    return text if text.startswith("refs/") else f"refs/heads/{text.lstrip('/')}"


def _check_repository(text: str, extent: Extent) -> Misspelling | None:
    name = re.sub(r"\A(?:\w+://[^/]*|[^/@]+@[^/:]+:|github\.com|gitlab\.com)?/*", "", text)
    name = name if extent in ("whole", "start") else text
    name = name.rstrip("/").removesuffix(".git") if extent in ("whole", "end") else name
    if name != text:
        return Misspelling("a repository has no host, no outer slashes and no .git", name or None)
    return no_wildcard(text, extent)


def _check_ref(text: str, extent: Extent) -> Misspelling | None:
    if wildcard := no_wildcard(text, extent):
        return wildcard
    if extent in ("end", "part") or (extent == "start" and re.fullmatch(r"r|re|ref|refs|refs/[^/]*", text)):
        return None
    if (meant := meant_ref(text)) != text:
        return Misspelling("a ref has its whole name, such as refs/heads/main or refs/tags/v1", meant)
    return None if extent == "start" or is_ref(text) else Misspelling("git has no such name for a ref")


def _check_commit(text: str, extent: Extent) -> Misspelling | None:
    if re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}" if extent == "whole" else r"[0-9a-f]*", text):
        return None
    return Misspelling('an id is 40 or 64 digits in lower-case hex; for a created or deleted ref, use matches("^0+$")')


def _check_push_option(text: str, extent: Extent) -> Misspelling | None:
    if extent in ("whole", "start") and (text.startswith("-") or text in ("force", "force-with-lease")):
        return Misspelling(
            "the options are the values given to `git push -o`; git's flags, such as --force, are not sent"
        )
    return no_wildcard(text, extent)


class GitInspector(Inspector):
    """Gives the repository and service from the head, and an item for each ref of a push. The pack is never read."""

    name = "push"
    variables: ClassVar = {
        "git.repository": Variable("string", checks={"": _check_repository}, folds_case=True),
        "git.service": Variable(
            "string", checks={"": one_of((FETCH, PUSH), _SERVICE_SYNONYMS)}, choices={"": (FETCH, PUSH)}
        ),
        "git.updates": Variable(
            "list<map<string, string>>",
            "body",
            {"[].ref": _check_ref, "[].old": _check_commit, "[].new": _check_commit},
            {"[]{}": Update._fields},
        ),
        "git.options": Variable("list<string>", "body", {"[]": _check_push_option}, is_open_ended=True),
    }
    record_fields = ("refs",)
    target: Target | None = None
    push: Push | None = None
    _reader: "PushReader | None" = None

    def head(self, request: Request, method: str, path: str) -> Facts:
        target = target_of(request, method, path)
        self.target = self.target or target
        return target.facts if target else {}

    def items(self, body: Body, reads: frozenset[str]) -> list[list[Item]]:
        if not reads <= PUSH_VARIABLES:
            raise Unreadable("it is a push, and a rule reads it as JSON or as a form")
        push = self._read(body)
        whole = {"git.updates": [update._asdict() for update in paced(push.updates)], "git.options": list(push.options)}
        return [[Item(update.ref, {**whole, REF: update.ref}) for update in paced(push.updates)] or [NO_ITEM]]

    def cost(self, size: int, items: int) -> int:
        return size + _REF_COST * items

    def record(self) -> Mapping[str, str | list[str]]:
        refs = {"refs": [update.ref for update in self.push.updates]} if self.push else {}
        return {
            **refs,
            **({"repository": self.target.repository, "service": self.target.service} if self.target else {}),
        }

    def covered(self, request: Request, data: bytes) -> Covered:
        push = self._read(Body(request, data))
        if not push.updates:
            raise Unreadable("the push has no updates")
        digest = hashlib.sha256(msgspec.json.encode([push.updates, push.options])).hexdigest()
        length = commands_length(data, push)
        return Covered(
            digest, _in_one_spelling(data[:length]), self.name, repository_of(request), length, push.has_pack
        )

    def forget_parsed(self) -> None:
        self._reader = None  # one that has failed would go on after the line that it could not read

    def refusal(self, body: Body, reason: str, advice: str) -> Refusal | None:
        request = body.request
        if request.media_type == PUSH_REQUEST:
            with suppress(Unreadable):
                report = rejection(self._read(body), reason, [reason, advice])
                media_type = None if report is None else b"application/x-git-receive-pack-result"
                return Refusal(media_type, report or b"", 200, after_upload=True)
        if request.path.endswith("/info/refs") and "".join(request.values_of(b"user-agent")).startswith("git/"):
            return Refusal(b"text/plain; charset=utf-8", f"{reason}\n{advice}\n".encode())
        return None

    def from_record(self, fields: Mapping[str, Sequence[str]]) -> Recorded | None:
        return Recorded(fields["refs"], push_body(fields["refs"])) if fields["refs"] else None

    def _read(self, body: Body) -> Push:
        """The push's commands. Raises BodyNeeded or Unreadable."""

        def read() -> Push:
            self._reader = self._reader or PushReader(body.request)
            if (push := self._reader.read(body.body)) is None:
                if body.problem or body.is_whole:
                    raise Unreadable(body.problem or "the push ends among its commands")
                raise BodyNeeded(whole=False)
            return push

        self.push = self.push or body.once("push", read)
        return self.push


def target_of(request: Request, method: str, path: str) -> Target | None:
    """The target in one reading of the method and path. None if it is not a request of git's. Raises Unreadable."""
    query, loose = request.target.partition("?")[2], _LOOSE.search(path[-256:])
    is_dumb = loose and loose[1] and query not in _DISCOVERIES and "service" not in unquote(query).lower()
    if loose is None or is_dumb:
        if any("git-receive-pack" in kind for kind in request.values_of(b"content-type")):
            raise Unreadable("it is labelled as a push, but its path is not one that git uses")
        return None
    exact = _EXACT.fullmatch(path)
    if exact and not exact[1].lower().endswith(".git"):
        if exact[2] and method == "POST" and not query:
            return Target(exact[1], exact[2], is_discovery=False)
        if not exact[2] and method in ("GET", "HEAD") and query in _DISCOVERIES:
            return Target(exact[1], _DISCOVERIES[query], True)
    raise Unreadable("it is aimed at a git service, but not in the form that git uses")


def other_fetch(path: str) -> Target | None:
    """The target of a request outside the smart protocol that reads a repository's contents all the same."""
    found = _OTHER_FETCH.search(path, 2)
    return found and Target(path[1 : found.start()], FETCH, is_discovery=False)


def is_ref(name: str) -> bool:
    return name.startswith("refs/") and not _BAD_REF.search(name)


class PushReader:
    """Reads the commands at the start of a push. The pack that follows them is left alone."""

    def __init__(self, request: Request) -> None:
        self._is_encoded = is_packed(request)
        self._offset = 0
        self._updates: list[Update] = []
        self._options: list[str] | None = None
        self._capabilities: frozenset[str] = frozenset()

    def read(self, start: bytes | bytearray) -> Push | None:
        """Go on reading, given all of the body so far. None if more is needed."""
        if self._is_encoded:
            raise Unreadable("the push is compressed, which git never does")
        while len(start) >= self._offset + 4:
            pause()
            header = bytes(start[self._offset : self._offset + 4])
            length = int(header, 16) if _LENGTH.fullmatch(header) else 1
            if 0 < length <= 4 or length > _LONGEST_LINE:
                raise Unreadable("the push is not in git's packet format")
            end = self._offset + (length or 4)
            if end > limits.GIT_COMMAND_BYTES:
                raise Unreadable(f"the push's commands are longer than {limits.GIT_COMMAND_BYTES} bytes")
            if len(start) < end:
                return None
            line, self._offset = bytes(start[self._offset + 4 : end]), end
            if length:
                self._take(line)
            elif self._options is None and "push-options" in self._capabilities:
                self._options = []
            else:
                return Push(tuple(self._updates), tuple(self._options or ()), self._capabilities)
        return None

    def _take(self, line: bytes) -> None:
        try:
            text = line.decode().removesuffix("\n")
        except UnicodeDecodeError:
            raise Unreadable("the push names a ref or option that is not UTF-8") from None
        command, nul, capabilities = text.partition("\0")
        if nul and (self._updates or not capabilities.isprintable()):  # the server would take them from any line
            raise Unreadable("the push has capabilities in the wrong place or form")
        if self._options is not None:
            self._options.append(text)
        elif command == "push-cert":
            raise Unreadable("the push is signed; send it without --signed")
        elif self._updates or not _SHALLOW.fullmatch(text):
            match = _COMMAND.fullmatch(command)
            if match is None or not is_ref(match[3]) or len(match[1]) != len(match[2]):
                raise Unreadable("the push has a command or ref name that is not valid")
            if len(match[3]) > limits.GIT_REF_CHARACTERS:
                raise Unreadable(f"the push has a ref name longer than {limits.GIT_REF_CHARACTERS} characters")
            if nul:
                self._capabilities = frozenset(word.partition("=")[0] for word in capabilities.split())
            self._updates.append(Update(match[3], match[1], match[2]))


def rejection(push: Push, reason: str, advice: Iterable[str]) -> bytes | None:
    """The answer that makes git print a reason beside each ref. None if the client asked for no report."""
    if not push.updates:
        return b""
    if push.capabilities.isdisjoint(("report-status", "report-status-v2")):
        return None
    lines = ["unpack ok", *(f"ng {update.ref} {reason[:500]}" for update in push.updates)]
    report = b"".join(_packet(f"{line}\n".encode()) for line in lines) + _FLUSH
    if "side-band-64k" not in push.capabilities:
        return report
    step = _LONGEST_LINE - 5
    bands = [b"\2" + f"{line[:2000]}\n".encode() for line in advice]
    bands += [b"\1" + report[start : start + step] for start in range(0, len(report), step)]
    return b"".join(map(_packet, bands)) + _FLUSH


def push_body(refs: Sequence[str], options: Sequence[str] = ()) -> bytes:
    """The commands of an imagined push. As in git's refspecs, `:NAME` deletes. `NAME (new)` creates."""
    lines = []
    for text in refs:
        name = text.removeprefix(":").removesuffix(" (new)")
        old, new = "0" if text.endswith(" (new)") else "1", "0" if text.startswith(":") else "2"
        lines.append(f"{old * 40} {new * 40} {name if name.startswith('refs/') else f'refs/heads/{name}'}")
    if lines:
        lines[0] += "\0report-status" + (" push-options" if options else "")
    sections = [lines, options] if options else [lines]
    return b"".join(b"".join(_packet(line.encode()) for line in section) + _FLUSH for section in sections)


def commands_length(body: bytes | bytearray, push: Push) -> int:
    """Where the pack begins in a push whose commands have been read."""
    flushes = (end for end, line in packets(body) if line is None)
    end = next(flushes)
    return next(flushes) if "push-options" in push.capabilities else end


def repository_of(request: Request) -> str:
    path = unquote(request.target.partition("?")[0])
    with suppress(Unreadable):
        if target := target_of(request, "POST", path):
            return target.repository
    return path


def packets(data: bytes | bytearray) -> Iterator[tuple[int, bytes | None]]:
    """Where each of git's packets ends, and its line; None for a flush."""
    start = 0
    while start < len(data):
        length = int(data[start : start + 4], 16)
        line, start = bytes(data[start + 4 : start + length]), start + (length or 4)
        yield start, line if length else None


def _in_one_spelling(commands: bytes) -> bytes:
    """A push's commands, with no choice left in the case of a length or in a line's optional ending."""
    spelt = []
    for _, line in packets(commands):
        if line is not None and len(line) > 1 and not line.endswith(b"\n\n"):
            line = line.removesuffix(b"\n")
        spelt.append(_FLUSH if line is None else _packet(line))
    return b"".join(spelt)


def _packet(payload: bytes) -> bytes:
    return b"%04x%b" % (len(payload) + 4, payload)
