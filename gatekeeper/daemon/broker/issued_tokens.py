"""Issued tokens in one request: putting back those that it has placeholders for, and keeping those in its reply."""

import base64
import json
from functools import partial
from urllib.parse import urlencode

from msgspec.structs import replace

from gatekeeper.core import limits
from gatekeeper.credentials.issued import FIELD, IssuedTokens, Token, TokenOrigin
from gatekeeper.credentials.types.static import Substitution
from gatekeeper.http.exchange import Body, Response
from gatekeeper.pipeline.filters.rewriting import rewritten_json
from gatekeeper.pipeline.request import RequestCrossing, Secrets
from gatekeeper.pipeline.upload import Need
from gatekeeper.policy import schema
from gatekeeper.policy.credentials import token_requests
from gatekeeper.policy.credentials.binding import Binding
from gatekeeper.policy.credentials.placeholders import Places, basic_pair, folded_header
from gatekeeper.policy.credentials.token_requests import FORM, PLACEHOLDER, Endpoint, Fields
from gatekeeper.policy.host_rules import ECHOING_METHODS
from gatekeeper.policy.model import Request
from gatekeeper.policy.readings import method_readings

MOST_REQUEST_BYTES = 64 * limits.KIB
_NO_CREDENTIAL = schema.Credential("", ())
_SHOWN = b"gk-issued-token"  # to an approver, for any token: a retry may have a newer one


async def read_token_request(tokens: IssuedTokens, crossing: RequestCrossing) -> None:
    """Keep the body of a request for a token, since it says whose token that is."""
    is_readable = not crossing.upload.is_whole and crossing.request.media_type in (FORM, "application/json", "")
    if is_readable and _may_ask_for_token(tokens, crossing):
        need = Need("asks for a token", MOST_REQUEST_BYTES, crossing.retry_advice, crossing.verdict.rules)
        await crossing.upload.keep(MOST_REQUEST_BYTES + 1, need)


def show_token(tokens: IssuedTokens, crossing: RequestCrossing) -> None:
    """Put the header that will carry a token, and its credential, in what a request's approval covers."""
    tokens.forget_stale(crossing.policy.credentials)
    for name, value in crossing.request.headers:
        token = tokens.find(basic_pair(value) or value)
        if token and _is_in_place(token, name, value) and _objection(tokens, token, crossing) is None:
            crossing.outgoing = _with_header(crossing.outgoing, name, _as_shown(token, value))
            crossing.token_credential = token.origin.credential
            return


async def with_tokens(tokens: IssuedTokens, crossing: RequestCrossing, secrets: Secrets) -> Secrets:
    """Add to a request's secrets what its issued tokens call for."""
    add = partial(_with_tokens, tokens, crossing, secrets)
    is_searched = crossing.upload.kept and crossing.request.media_type in (FORM, "multipart/form-data")
    return await crossing.in_steps(add) if is_searched else add()


def _with_tokens(tokens: IssuedTokens, crossing: RequestCrossing, secrets: Secrets) -> Secrets:
    request, binding = crossing.request, crossing.host_rules.binding
    secrets = replace(secrets, on_challenge=partial(_note_challenges, tokens, request, binding))
    if crossing.approver is not None:
        headers = [field for field in secrets.request.headers if _SHOWN not in (basic_pair(field[1]) or field[1])]
        secrets = replace(secrets, request=replace(secrets.request, headers=headers))
    asks = _may_ask_for_token(tokens, crossing)
    if not (tokens or asks) or crossing.verdict.waived is not None:
        return _scrubbing(tokens, request, secrets)
    tokens.forget_stale(crossing.policy.credentials)
    spec = crossing.policy.credentials.get(crossing.verdict.credential or "")
    if spec is None or spec.type != "aws_sigv4":  # any change would spoil its signature
        step = _TokenStep(tokens, crossing, secrets)
        step.restore_header()
        if asks:
            step.prepare_token_request()
        secrets = step.secrets
    return _scrubbing(tokens, request, secrets)


def _may_ask_for_token(tokens: IssuedTokens, crossing: RequestCrossing) -> bool:
    request = crossing.request
    return token_requests.may_be_login(request) or _is_for_registry(crossing) or tokens.is_named(request)


def _is_for_registry(crossing: RequestCrossing) -> bool:
    unpacked = crossing.content.unpacked if crossing.content else None
    return token_requests.is_for_registry(crossing.request, unpacked or crossing.upload.kept)


def _scrubbing(tokens: IssuedTokens, request: Request, secrets: Secrets) -> Secrets:
    for name, found in tokens.spellings_for(request.host) if tokens else ():
        secrets.spellings[name] = (*secrets.spellings.get(name, ()), *found)
    return secrets


def _is_in_place(token: Token, name: bytes, value: bytes) -> bool:
    return Places(token.origin.spec or _NO_CREDENTIAL, token.placeholder).find(name, value) is not None


def _objection(tokens: IssuedTokens, token: Token, crossing: RequestCrossing) -> str | None:
    """Why a token must not go with a request."""
    if token.origin.credential and crossing.verdict.credential not in (None, token.origin.credential):
        return "the rule names another credential"
    if not ECHOING_METHODS.isdisjoint(method_readings(crossing.request)):
        return "TRACE would echo it"
    return tokens.objection(token, crossing.request, crossing.host_rules.binding)


def _as_shown(token: Token, value: bytes) -> bytes:
    pair = basic_pair(value)
    text = (pair or value).replace(token.placeholder.encode(), _SHOWN)
    return b"Basic " + base64.b64encode(text) if pair else text


def _with_header(request: Request, name: bytes, value: bytes) -> Request:
    others = [field for field in request.headers if folded_header(field[0]) != folded_header(name)]
    return replace(request, headers=[*others, (name, value)])


class _TokenStep:
    """The changes to one request. Its verdict comes to name the credential that a token in it was issued for."""

    def __init__(self, tokens: IssuedTokens, crossing: RequestCrossing, secrets: Secrets) -> None:
        self.secrets = secrets
        self._tokens = tokens
        self._crossing = crossing
        self._request = crossing.request

    def restore_header(self) -> None:
        """Send a token where the client put its placeholder, if that is a place for a key."""
        for name, value in self._request.headers:
            if not PLACEHOLDER.search(text := basic_pair(value) or value):
                continue
            if (token := self._tokens.find(text)) is None:
                return self._withhold("it has expired, or the broker has restarted")
            if _is_in_place(token, name, value) and self._admits(token, self._unless_shown(token, name, value)):
                substitution = Substitution(token.secret, token.origin.spec or _NO_CREDENTIAL, token.placeholder)
                header = substitution.apply(replace(self._request, headers=[(name, value)]), None).request.headers[0]
                sent = _with_header(self.secrets.request, *header)
                self.secrets = replace(self.secrets, request=sent, on_rejected=None)
                return None
        return None

    def _unless_shown(self, token: Token, name: bytes, value: bytes) -> str | None:
        """The objection to a header that an approved request did not have when it was asked about."""
        crossing = self._crossing
        approved = ((folded_header(each), text) for each, text in crossing.outgoing.headers)
        is_unseen = crossing.approver is not None and (folded_header(name), _as_shown(token, value)) not in approved
        return "the request was approved without it" if is_unseen else None

    def prepare_token_request(self) -> None:
        """Put the brokered login or refresh token in the request's body, and watch its reply."""
        request, crossing = self._request, self._crossing
        query = token_requests.form_fields(request.target.partition("?")[2])
        is_whole = crossing.upload.is_whole and len(crossing.upload.kept) <= MOST_REQUEST_BYTES
        body = token_requests.fields_of(request, bytes(crossing.upload.kept)) if is_whole else None
        brokered = self._brokered_fields(body) if body and len(dict(body)) == len(body) else {}
        if brokered:
            self._set_body(dict(body or ()) | brokered)
        name, is_named = crossing.verdict.credential, self._tokens.is_named(request)
        has_no_own_key = crossing.host_rules.binding.removes_own_keys(name)
        if name is None and not (is_named and has_no_own_key):
            return
        fields = [*(query or ()), *(field for field in body or () if field[0] not in brokered)]
        origin = TokenOrigin(
            Endpoint.of(request),
            name,
            crossing.policy.credentials.get(name or ""),
            token_requests.is_login(request.method, request.path),
            has_no_own_key and query is not None and body is not None and token_requests.proves_nothing(fields),
        )
        is_certain = is_named or _is_for_registry(crossing)
        keep = partial(_keep_tokens, self._tokens, origin, request.method == "POST", is_certain)
        sent = self.secrets.request  # a part of the reply could not be read
        headers = [field for field in sent.headers if folded_header(field[0]) != b"range"]
        self.secrets = replace(self.secrets, request=replace(sent, headers=headers), token_filter=keep)

    def _brokered_fields(self, body: Fields) -> dict[str, str]:
        """New values for the fields of a refresh grant, or of the password grant that containerd sends."""
        for name, value in body:
            is_refresh = name.lower().startswith("refresh") and FIELD.fullmatch(name) and isinstance(value, str)
            token = self._tokens.find(value.encode()) if is_refresh else None
            if token and token.is_refresh and token.placeholder == value and self._admits(token):
                return {name: token.secret.decode()}
        credential, given = self._crossing.verdict.credential, dict(body)
        if given.get("grant_type") != "password" or not self._tokens.takes_login(self._request, credential or ""):
            return {}
        sent = next((value for name, value in self.secrets.request.headers if name.lower() == b"authorization"), b"")
        if pair := basic_pair(sent):
            user, _, password = pair.decode(errors="replace").partition(":")
            return {"username": user, "password": password}
        if sent.startswith(b"Bearer "):  # a credential with no user's name takes the client's, as `substitute` does
            return {"username": given.get("username", ""), "password": sent[7:].decode(errors="replace")}
        return {}

    def _admits(self, token: Token, objection: str | None = None) -> bool:
        crossing, request, name = self._crossing, self._request, token.origin.credential
        if objection := _objection(self._tokens, token, crossing) or objection:
            self._withhold(objection)
            return False
        token.hosts.add(request.host)
        crossing.verdict = replace(crossing.verdict, credential=name or crossing.verdict.credential)
        return True

    def _withhold(self, cause: str) -> None:
        self.secrets = replace(self.secrets, if_rejected=f"an issued token was not sent: {cause}")

    def _set_body(self, fields: dict[str, object]) -> None:
        request = self.secrets.request
        body = (urlencode(fields) if request.media_type == FORM else json.dumps(fields)).encode()
        self._crossing.upload.kept = bytearray(body)
        length = b"%d" % len(body)
        headers = [(name, length if name.lower() == b"content-length" else value) for name, value in request.headers]
        self.secrets = replace(self.secrets, request=replace(request, headers=headers))


def _note_challenges(tokens: IssuedTokens, request: Request, binding: Binding, response: Response) -> None:
    for name, value in response.headers:
        if name.lower() == b"www-authenticate":
            tokens.note_challenge(request, binding, value.decode("latin-1"))


def _keep_tokens(
    tokens: IssuedTokens, origin: TokenOrigin, is_posted: bool, is_certain: bool, response: Response, body: Body
) -> tuple[Response, Body]:
    """Unless the request was certainly for a token, its reply must be labelled JSON and must not be a stored file."""
    headers = {name.lower(): value.lower() for name, value in response.headers}
    is_made = b"json" in headers.get(b"content-type", b"") and b"last-modified" not in headers
    if not 200 <= response.status < 300:
        return response, body
    response = Response.of(response.status, response.reason, tokens.with_placeholders_in(response.headers, origin))
    if not (is_made or is_certain):
        return response, body
    origin = origin._replace(is_login=origin.is_login and is_made)
    return rewritten_json(response, body, partial(tokens.with_placeholders, origin=origin, is_posted=is_posted))
