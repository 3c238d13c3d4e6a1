"""Keeping a credential out of the responses of its server."""

import asyncio
import re

from gatekeeper.core.errors import UpstreamFailed
from gatekeeper.credentials.scrubbing.envelopes import EnvelopeScrubber
from gatekeeper.credentials.scrubbing.frames import FrameScrubber
from gatekeeper.credentials.scrubbing.scrubber import Scrubber
from gatekeeper.credentials.scrubbing.spdy import SpdyScrubber
from gatekeeper.http.exchange import Body, BodyFilter, Response
from gatekeeper.http.inflating import Inflated
from gatekeeper.policy.model import Headers

_INFLATABLE = ([b"gzip"], [b"x-gzip"], [b"deflate"])
# These describe the bytes that the server sent. A client that checked them against others would fail.
OF_BODY_BYTES = re.compile(
    rb"content-(encoding|length|md5)|((content|repr)-)?digest|x-amz-checksum-.*|x-goog-hash", re.IGNORECASE
)
_ENVELOPED = re.compile(rb"application/(grpc(-web)?(\+[\w.-]+)?|connect\+[\w.-]+) *(;.*)?", re.IGNORECASE)
_NOT_PLAIN = re.compile(rb"content-(?:encoding|type:[ \t]*application/(?:grpc|connect))")
_OF_STORED_OBJECTS = frozenset({b"x-goog-stored-content-encoding", b"x-ms-blob-type"})


def scrub_response(
    scrubber: Scrubber, response: Response, body: Body, *, from_s3: bool = False, is_spdy: bool = False
) -> tuple[Response, Body]:
    """Mask the secrets in a head, and wrap its body so that they are masked there, under any compression or framing."""
    is_usual = response.status != 101 and not _NOT_PLAIN.search(response.lines.lower())
    if is_usual and not scrubber.finds(response.reason + response.lines):
        return response, _Scrubbed(body, scrubber)

    headers = _scrub_fields(scrubber, response.headers)
    reason = scrubber.whole(response.reason)
    if response.status == 101:
        return Response.of(101, reason, headers), _Messages(
            body, scrubber, (SpdyScrubber if is_spdy else FrameScrubber)(scrubber)
        )
    if not (body.done or _is_stored_object(response, from_s3)) and (plain := inflated(response, body)) is not body:
        body, headers = plain, [field for field in headers if not OF_BODY_BYTES.fullmatch(field[0])]
    kinds = (value for name, value in response.headers if name.lower() == b"content-type")
    if response.status == 200 and not body.done and any(map(_ENVELOPED.fullmatch, kinds)):
        headers = [field for field in headers if field[0].lower() != b"content-length"]
        return Response.of(200, reason, headers), _Messages(body, scrubber, EnvelopeScrubber(scrubber))
    return Response.of(response.status, reason, headers), _Scrubbed(body, scrubber)


def inflated(response: Response, body: Body) -> Body:
    """The body without its Content-Encoding. Raises UpstreamFailed if that cannot be undone."""
    listed = (value for name, value in response.headers if name.lower() == b"content-encoding")
    codings = [
        c for value in listed for part in value.lower().split(b",") if (c := part.strip()) not in (b"", b"identity")
    ]
    if codings and codings not in _INFLATABLE:
        raise UpstreamFailed("the server's response has an encoding that cannot be checked for the credential")
    return Inflated(body) if codings else body


def _is_stored_object(response: Response, from_s3: bool) -> bool:
    """Whether the encoding is its uploader's. It is then an archive like any other, and its reader wants it as is."""
    is_store = from_s3 or any(name.lower() in _OF_STORED_OBJECTS for name, _ in response.headers)
    return is_store and response.status in (200, 206)


def _scrub_fields(scrubber: Scrubber, fields: Headers) -> Headers:
    return [(scrubber.whole(name), scrubber.whole(value)) for name, value in fields]


class _Scrubbed(BodyFilter):
    """A plain body with its secrets masked."""

    def __init__(self, source: Body, scrubber: Scrubber) -> None:
        super().__init__(source)
        self.trailers = []
        self._scrubber = scrubber

    def take(self) -> bytes:
        data = self.source.take()
        self.done = self.source.done
        if self.source.trailers:
            self.trailers = _scrub_fields(self._scrubber, self.source.trailers)
        return self._scrubber.feed(data, last=self.done)


class _Messages(BodyFilter):
    """A body of WebSocket or SPDY frames or gRPC messages with their secrets masked."""

    def __init__(
        self, source: Body, scrubber: Scrubber, framing: EnvelopeScrubber | FrameScrubber | SpdyScrubber
    ) -> None:
        super().__init__(source)
        self.sized, self.done, self.trailers = False, False, []
        self._scrubber = scrubber
        self._framing = framing

    def take(self) -> bytes:
        data = self._framing.feed(b"" if self._framing.backlog else self.source.take(), last=self.source.done)
        if self.source.done and not self._framing.backlog:
            self.done, self.trailers = True, _scrub_fields(self._scrubber, self.source.trailers)
        return data

    async def wait(self) -> None:
        await (asyncio.sleep(0) if self._framing.backlog else self.source.wait())
