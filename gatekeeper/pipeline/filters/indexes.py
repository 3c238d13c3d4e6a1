"""The response filter that leaves young versions out of a package's index."""

import re
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from gatekeeper.audit.recorder import Recorder
from gatekeeper.core import limits
from gatekeeper.core.errors import UpstreamFailed
from gatekeeper.http.exchange import Body, Response
from gatekeeper.http.transfer import ResponseFilter
from gatekeeper.net.stepping import Computation
from gatekeeper.pipeline.filters.holding import MadeBody
from gatekeeper.pipeline.filters.scrubbing import OF_BODY_BYTES
from gatekeeper.pipeline.request import RequestCrossing
from gatekeeper.policy.model import Request
from gatekeeper.policy.packages import npm_index, python_index
from gatekeeper.policy.packages.documents import BadIndex, Index, RewrittenIndex, in_chunks

# The same index gives another answer as its versions age, so no copy may be confirmed or continued.
_NOT_SENT = re.compile(rb"accept|accept-encoding|if-.*|range|a-im|available-dictionary", re.IGNORECASE)
_NOT_PASSED_ON = re.compile(
    rb"etag|last-modified|cache-control|expires|age|accept-ranges|content-range|vary", re.IGNORECASE
)


def package_indexes(crossing: RequestCrossing, _: Recorder) -> ResponseFilter | None:
    """The proxy's check of packages chooses this one, since it also applies to what the broker sends."""
    return crossing.package_filter


def for_whole_index(request: Request, ecosystem: str) -> Request:
    """A request for the form of an index that has dates."""
    accept = python_index.ACCEPT if ecosystem == "python" else npm_index.ACCEPT
    kept = [field for field in request.headers if not _NOT_SENT.fullmatch(field[0].replace(b"_", b"-"))]
    return replace(request, headers=[*kept, (b"Accept", accept), (b"Accept-Encoding", b"gzip")])


def read_index(data: bytearray, ecosystem: str) -> Awaitable[Index]:
    return work_on_index(lambda: python_index.read(data) if ecosystem == "python" else npm_index.read(data))


async def work_on_index[T](call: Callable[[], T]) -> T:
    """Do it in steps, between which the process's other tasks run. Raises UpstreamFailed."""
    try:
        return await Computation(call, 0).run()
    except BadIndex as error:
        raise UpstreamFailed(f"the index {error}") from None


def response_with(response: Response, document: RewrittenIndex) -> tuple[Response, Body]:
    """A response with a rewritten index, which a client may store but must ask for again."""
    own = {b"Content-Length": b"%d" % sum(map(len, document.pieces)), b"Cache-Control": b"no-cache", b"Vary": b"Accept"}
    own |= {b"Content-Type": document.media_type} if document.media_type else {}
    headers = [
        (name, value)
        for name, value in response.headers
        if not (OF_BODY_BYTES.fullmatch(name) or _NOT_PASSED_ON.fullmatch(name) or name.title() in own)
    ]
    body = MadeBody(in_chunks(document.pieces, limits.STREAM_BUFFER_BYTES // 4))
    return Response.of(200, b"OK", [*headers, *own.items()]), body
