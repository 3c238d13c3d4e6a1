"""The filters for a response to a request that carried a secret, or whose server has been sent one."""

from gatekeeper.audit.recorder import Recorder
from gatekeeper.core.errors import UpstreamFailed
from gatekeeper.credentials.scrubbing.scrubber import Scrubber
from gatekeeper.http.exchange import Body, Response
from gatekeeper.http.transfer import ResponseFilter
from gatekeeper.pipeline.filters.scrubbing import scrub_response
from gatekeeper.pipeline.request import RequestCrossing
from gatekeeper.policy.inspectors.kubernetes import SPDY

_LINKS = frozenset({b"location", b"content-location", b"link", b"refresh"})


def issued_tokens(crossing: RequestCrossing, _: Recorder) -> ResponseFilter | None:
    """Replace the tokens in a token service's reply with placeholders."""
    return crossing.secrets.token_filter if crossing.secrets else None


def credential_echoes(crossing: RequestCrossing, recorder: Recorder) -> ResponseFilter | None:
    """Scrub the server's credentials from its response. Each one that is found is one violation."""
    if (secrets := crossing.secrets) is None or secrets.proxy_password is not None:
        return None
    reported: set[str] = set()
    carried = crossing.verdict.credential

    def report() -> None:
        for secret in found:
            if (name := next(name for name, own in secrets.spellings.items() if secret in own)) not in reported:
                reported.add(name)
                reason = f"the server echoed credential '{name}', which was scrubbed from its response"
                recorder.violation(crossing, name, reason)

    def scrub(response: Response, body: Body) -> tuple[Response, Body]:
        if response.status == 401:
            if secrets.on_rejected is not None:
                secrets.on_rejected()
            if secrets.on_challenge is not None:
                secrets.on_challenge(response)
        if secrets.in_path is not None:
            response = _with_placeholder_in_links(response, *secrets.in_path)
            if response.status >= 300 and carried:  # such a page usually quotes the path
                reported.add(carried)
        is_spdy = secrets.request.upgrade == SPDY
        return scrub_response(scrubber, response, body, from_s3=secrets.is_for_object_store, is_spdy=is_spdy)

    scrubber = Scrubber(sum(secrets.spellings.values(), ()), report)
    found = scrubber.found  # `report` does not hold the scrubber, so no cycle is left for the collector
    return scrub


def _with_placeholder_in_links(response: Response, key: bytes, placeholder: bytes) -> Response:
    """Put the placeholder back where a link repeats the key in the path, so that the client can follow it."""
    headers = [
        (name, value.replace(key, placeholder) if name.lower() in _LINKS else value) for name, value in response.headers
    ]
    return Response.of(response.status, response.reason, headers)


def corporate_proxy_errors(crossing: RequestCrossing, _: Recorder) -> ResponseFilter | None:
    """Keep the corporate proxy's password out of its error pages, which may quote it."""
    if (secrets := crossing.secrets) is None or secrets.proxy_password is None:
        return None

    def scrub(response: Response, body: Body) -> tuple[Response, Body]:
        if response.status == 407:
            raise UpstreamFailed("the corporate proxy wants another `upstream.proxy.username` or `password`")
        if not secrets.proxy_password or response.status < 400:
            return response, body
        return scrub_response(Scrubber(secrets.proxy_password, lambda: None), response, body)

    return scrub
