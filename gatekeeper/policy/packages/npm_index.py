"""npm's document for a package, full or abbreviated, and its tags."""

from collections.abc import Iterable, Mapping

from msgspec import Raw

from gatekeeper.core import limits
from gatekeeper.core.pacing import pause
from gatekeeper.policy.packages.documents import (
    Admits,
    BadIndex,
    Dates,
    Piece,
    RewrittenIndex,
    json_object,
    json_value,
    members_of,
    moment_of,
    note_date,
    object_of,
    text_of,
)
from gatekeeper.policy.packages.names import Precedence, npm_precedence, npm_version

ACCEPT = b"application/json"  # the abbreviated document has no `time`, and every client reads the full one

_MOST_TAGS_MENDED = 64  # each takes a pass over the versions; the rest of the young ones are dropped


def key_of(version: str) -> str:
    return npm_version(version) or str(version)


class NpmIndex:
    """A package's document."""

    def __init__(self, members: dict[str, Raw], versions: dict[str, Raw], times: dict[str, Raw], dates: Dates) -> None:
        self._members = members
        self._versions = versions
        self._times = times
        self.dates = dates

    def rewritten(self, admits: Admits, accept: str) -> RewrittenIndex:
        kept, times = {}, dict(self._times)
        for version, manifest in self._versions.items():
            if admits(self.dates[key_of(version)]):
                kept[version] = manifest
            else:
                times.pop(version, None)
            pause()
        tags = mended_tags(_texts(_mapping(self._members.get("dist-tags"))), kept)
        changed = {"versions": json_object(kept), "time": json_object(times)}
        changed["dist-tags"] = json_value(tags)
        members: dict[str, Raw | list[Piece]] = {key: changed.get(key, raw) for key, raw in self._members.items()}
        return RewrittenIndex(json_object(members))


def read(data: bytearray) -> NpmIndex:
    """Raises BadIndex."""
    members = members_of(data)
    pause()
    versions = object_of(members.get("versions", Raw(b"{}")))
    pause()
    times = _mapping(members.get("time"))
    # A mirror may have only the abbreviated document. No version in that is younger than its last change.
    changed = None if times else moment_of(text_of(members.get("modified")))
    dates: dict[str, float | None] = {}
    for version in versions:
        note_date(dates, key_of(version), moment_of(text_of(times.get(version))) or changed)
        pause()
    return NpmIndex(members, versions, times, dates)


def tags_in(data: bytearray, *, is_manifest: bool) -> dict[str, str]:
    """The tags in a list of them, or the one that the manifest of `latest` shows. Raises BadIndex."""
    if len(data) > limits.SERVICE_REPLY_BYTES:
        raise BadIndex(f"has tags, or a manifest, of more than {limits.SERVICE_REPLY_BYTES} bytes")
    members = members_of(data)
    return _texts({"latest": members.get("version")} if is_manifest else members)


def mended_tags(tags: Mapping[str, str], versions: Iterable[str]) -> dict[str, str]:
    """Tags that name only these versions. One that named another moves back to the nearest of its kind, or goes."""
    ranks: dict[str, Precedence | None] = {}
    for version in map(str, versions):
        ranks[version] = npm_precedence(version)
        pause()
    mended, passes = {}, 0
    for tag, named in sorted(tags.items(), key=lambda item: item[0] != "latest"):
        if named in ranks:
            mended[tag] = named
        elif passes < _MOST_TAGS_MENDED and (rank := npm_precedence(named)):
            passes += 1
            if nearest := _nearest(ranks, rank, is_latest=tag == "latest"):
                mended[tag] = nearest
        pause()
    return mended


def _nearest(ranks: Mapping[str, Precedence | None], named: Precedence, *, is_latest: bool) -> str | None:
    """The highest version below one that is gone.

    Any tag but `latest` keeps its major version, and its kind of pre-release. `latest` takes whatever there is, since
    clients fail without it, but prefers a lower version to a higher one, and one of its own kind to any other.
    """
    best: tuple[tuple[bool, bool, bool, Precedence], str] | None = None
    for version, rank in ranks.items():
        if rank is not None:
            is_lower, is_alike = rank < named, _channel(rank) == _channel(named)
            if is_latest or (is_lower and is_alike and rank[0][0] == named[0][0]):
                found = (is_lower, is_alike, rank[1], rank), version
                best = found if best is None else max(best, found)
        pause()
    return best[1] if best else None


def _channel(rank: Precedence) -> str | None:
    """None for a release, and the word for a pre-release: `beta` for both beta.2 and beta-4f2a."""
    return None if rank[1] else rank[2][0][2].partition("-")[0].rstrip("0123456789")


def _mapping(raw: Raw | None) -> dict[str, Raw]:
    return object_of(raw) if raw is not None and memoryview(raw)[0] == ord("{") else {}


def _texts(members: Mapping[str, Raw | None]) -> dict[str, str]:
    texts = {}
    for key, raw in members.items():
        if text := text_of(raw):
            texts[str(key)] = text
        pause()
    return texts
