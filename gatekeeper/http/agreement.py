"""The name looked up, SNI, Host and an absolute target must all say the same.

SNI and Host may be a short name of a cluster's Service. The server is sent the full one as its Host.
"""

import re
from contextlib import suppress
from functools import lru_cache

from gatekeeper.core.text import clipped
from gatekeeper.http.exchange import Origin, RequestHead
from gatekeeper.policy.inspectors.kubernetes import SPDY, opens_stream
from gatekeeper.policy.model import DEFAULT_PORTS, Headers, Refused, Request, Scheme, refusal
from gatekeeper.policy.names import BadName, canonical_host, is_address, join_authority, split_authority
from gatekeeper.policy.search_list import NO_SEARCH, SearchList

_ABSOLUTE = re.compile(r"(https?)://([^/?]*)(.*)", re.IGNORECASE | re.DOTALL)
_NOT_A_TRAILER = re.compile(
    rb"(host|te|connection|cookie|upgrade|expect|content.length|transfer.encoding)$|gatekeeper|.*(auth|method|key|token)",
    re.IGNORECASE,
)
_MAX_AUTHORITY = 300


class NotHttp(Refused):
    """The request would turn its connection over to another protocol."""


def check_server_name(server_name: str | None, host: str, search: SearchList = NO_SEARCH) -> str:
    """The name that a client expects in a certificate.

    Raises Refused unless SNI names the host. Without a name, a shared server would choose the site.
    """
    if server_name is None:
        if not is_address(host):
            raise Refused(refusal(f"the TLS handshake names no server; it must name {host}"))
        return host
    with suppress(BadName):
        if (name := canonical_host(server_name)) == host or search.is_short_for(name, host):
            return name
    raise Refused(refusal(f"the TLS handshake names {clipped(server_name, _MAX_AUTHORITY)}, not {host}"))


def absolute_origin(target: str) -> Origin | None:
    """Where a target such as `http://host/path` points; None for any other form. Raises BadName."""
    match = _ABSOLUTE.fullmatch(target)
    if match is None:
        return None
    scheme: Scheme = "https" if match[1].lower() == "https" else "http"
    host, port = split_authority(match[2])
    return Origin(scheme, host, port or DEFAULT_PORTS[scheme])


def agreed_request(head: RequestHead, origin: Origin, search: SearchList = NO_SEARCH) -> Request:
    """The request to judge and send. Raises Refused if it names another destination."""
    if head.method == "CONNECT":
        raise NotHttp(refusal("CONNECT would open a tunnel that no rule has judged"))
    target = head.target
    if not target.startswith("/") and (head.method, target) != ("OPTIONS", "*"):
        target = _origin_form(target, origin)
    authority = head.authority
    if authority is not None and (len(authority) > _MAX_AUTHORITY or not _names(authority, origin, search)):
        where = join_authority(origin.host, origin.port)
        raise Refused(
            refusal(f"the request's Host is {clipped(authority, _MAX_AUTHORITY)}, but it was sent to {where}")
        )
    if head.upgrade not in (None, "websocket") and not (head.upgrade == SPDY and opens_stream(target)):
        raise NotHttp(refusal(f"an upgrade to {clipped(head.upgrade or '', 40)} cannot be judged"))
    return Request(head.method, origin.scheme, origin.host, origin.port, target, head.headers, head.upgrade)


def passable_trailers(request: Request, trailers: Headers) -> Headers:
    """The trailers that restate nothing. They come after the verdict, and servers may merge them in."""
    stated = {name.lower() for name, _ in request.headers}
    return [field for field in trailers if field[0].lower() not in stated and not _NOT_A_TRAILER.match(field[0])]


def _origin_form(target: str, origin: Origin) -> str:
    try:
        agrees = absolute_origin(target) == origin
    except BadName:
        agrees = False
    match = _ABSOLUTE.fullmatch(target)
    if not agrees or match is None:
        where = join_authority(origin.host, origin.port)
        raise Refused(refusal(f"the request's target is not a path or URL on {origin.scheme}://{where}"))
    return match[3] if match[3].startswith("/") else "/" + match[3]


@lru_cache(maxsize=1024)
def _names(authority: str, origin: Origin, search: SearchList) -> bool:
    try:
        host, port = split_authority(authority)
    except BadName:
        return False
    return (host == origin.host or search.is_short_for(host, origin.host)) and port in (None, origin.port)
