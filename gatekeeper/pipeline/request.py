"""A crossing that is one HTTP request."""

import asyncio
import time
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from gatekeeper.core import limits
from gatekeeper.core.errors import ClientFailed, TlsFailed, UpstreamFailed
from gatekeeper.http import replies
from gatekeeper.http.agreement import NotHttp, agreed_request
from gatekeeper.http.exchange import (
    Body,
    Call,
    Exchange,
    Http1Required,
    NotSent,
    NotTaken,
    Origin,
    Response,
    Sink,
    size_of_head,
)
from gatekeeper.http.transfer import ResponseFilter, Transfer
from gatekeeper.net.handshake import Handshake
from gatekeeper.pipeline.crossing import ABANDONED, INTERNAL_ERROR, Abandoned, Crossing, is_expected
from gatekeeper.pipeline.refusing import refusal_for
from gatekeeper.pipeline.upload import MeteredBody, Need, Replay, Upload, WatchedForm
from gatekeeper.pipeline.upstreams import WANTS_CERTIFICATE, ConnectionPool, FirstCall, Route
from gatekeeper.policy import form_overrides
from gatekeeper.policy.content import Content
from gatekeeper.policy.host_rules import HostRules
from gatekeeper.policy.inspectors import BodyNeeded
from gatekeeper.policy.model import Refused, Request, Verdict

_SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS"})
_WITHOUT_CERTIFICATE = frozenset({400, 401, 403, 496})
_UNIDENTIFIED = Request("", "http", "", 0, "", [])


class Secrets(Struct, frozen=True):
    """A request with its credential, and what the response filters must know of that. Only the broker has any."""

    request: Request
    spellings: dict[str, tuple[bytes, ...]] = {}  # to scrub from the response, by credential
    proxy_password: tuple[bytes, ...] | None = None  # its spellings, if the request goes to the corporate proxy
    on_rejected: Callable[[], None] | None = None
    is_for_object_store: bool = False
    in_path: tuple[bytes, bytes] | None = None  # the secret as the path has it, and its placeholder
    on_challenge: Callable[[Response], None] | None = None  # for a 401
    token_filter: ResponseFilter | None = None  # keeps the tokens that the response issues
    if_rejected: str | None = None  # what may explain a 401 or a 403
    handshake: Handshake | None = None


class _Sending(Struct):
    """How a request is sent, settled at the first dial and kept for any later one."""

    route: Route
    body: Body
    replay: Replay | None
    is_repeatable: bool  # it may be sent again if an idle connection turns out to be closed
    may_reuse: bool = True
    attempts: int = 0
    call: Call | None = None  # from a dial until its relay


class RequestCrossing(Crossing, kw_only=True):
    """A request: `request` as it was judged, `outgoing` as it leaves apart from `secrets`."""

    noun = "request"
    retry_advice = "Send it again."

    exchange: Exchange
    origin: Origin
    upload: Upload
    pool: ConnectionPool
    request: Request = _UNIDENTIFIED
    outgoing: Request = _UNIDENTIFIED
    secrets: Secrets | None = None
    token_credential: str | None = None  # that of an issued token which its approver is shown
    judge_messages: Callable[[Body, Sink], Body] | None = None  # if it opens a WebSocket that carries calls to a model
    package_filter: ResponseFilter | None = None  # applied in the proxy, also to what the broker sends
    on_release: Callable[[], None] | None = None  # gives back the memory that it holds
    _sending: _Sending | None = None
    _form_checked_by: HostRules | None = None

    @property
    def content(self) -> Content | None:
        return self.upload.content

    @property
    def can_send_more(self) -> bool:
        return self.request.upgrade is not None or not self.upload.is_whole

    @property
    def is_given_up(self) -> bool:
        return self.exchange.is_given_up or (self.task is not None and self.task.cancelling() > 0)

    @property
    def is_forwarded(self) -> bool:
        """Whether it goes to the corporate proxy as a whole URL."""
        return self.policy.is_forwarded(self.request, self.verdict)

    def identify(self) -> None:
        try:
            self.request = agreed_request(self.exchange.head, self.origin, self.policy.search)
        except NotHttp as refused:
            if self.origin.scheme != "https":
                raise
            reason = self.host_rules.with_passthrough_advice(refused.verdict.reason)
            raise Refused(replace(refused.verdict, reason=reason)) from None

    @property
    def input_size(self) -> int:
        return max(self.upload.content_of(self.request).size, len(self.upload.kept))

    @property
    def is_quick_to_judge(self) -> bool:
        return self.host_rules.is_quick and not self.upload.kept and len(self.request.target) < limits.SMALL_INPUT_BYTES

    def judge(self) -> Verdict:
        rules, content = self.host_rules, self.upload.content_of(self.request)
        verdict = rules.judge_request(content, time.time())
        if content.is_inspected:
            self.details = content.details()
        return verdict

    def remove_own_keys(self) -> None:
        """Make `outgoing`: the request without the keys that the sandbox put in it, where the host is brokered."""
        self.outgoing = self.host_rules.binding.without_own_keys(self.request, self.verdict.credential)

    async def read_body(self, needed: BodyNeeded, limit: int | None = None) -> None:
        content = self.upload.content_of(self.request)
        await self.upload.supply(content, needed, limit or content.most_bytes)

    @property
    def may_override_method(self) -> bool:
        return form_overrides.may_override(self.host_rules, self.request)

    async def check_small_form(self) -> None:
        """Judge the method that a kept form names, before anything is sent. Any other is watched as it streams."""
        if form_overrides.is_small_form(self.request):
            need = Need("is a small form", form_overrides.SMALL_FORM_BYTES, self.retry_advice, self.verdict.rules)
            await self.upload.keep_whole(need)
            self.host_rules = self.current_rules()
        if self.upload.kept and self.upload.is_whole:  # it is small, or a rule has read it
            await self.check_kept_form(self.verdict)

    async def check_kept_form(self, verdict: Verdict) -> None:
        rules, content = self.host_rules, self.upload.content_of(self.request)
        await self.in_steps(lambda: form_overrides.check_kept(rules, content, verdict, bytes(self.upload.kept)))
        self._form_checked_by = rules if self.upload.is_whole else None

    def is_form_checked(self) -> bool:
        """Whether its whole form has passed the rules that hold now. An approval may have replaced that body."""
        return self._form_checked_by is self.current_rules() and self.approval is None

    async def in_steps[T](self, call: Callable[[], T]) -> T:
        """Do something with its body that may take long."""
        return await self.pool.quotas.computations.run(call, self.input_size, is_further=self.ruling is not None)

    def size(self, *, with_kept: bool = False) -> int:
        kept = len(self.upload.kept) if with_kept and not self.exchange.body.sized else 0
        return min(size_of_head(self.outgoing) + form_overrides.stated_length(self.outgoing) + kept, 2**62)

    def has_left(self) -> bool:
        return self.exchange.has_left()

    async def dial(self) -> None:
        sending = self._sending = self._sending or self._plan()
        call = self.pool.reuse(sending.route, repeatable=sending.is_repeatable) if sending.may_reuse else None
        sending.call = call = call or await self.pool.open(sending.route, self)
        sending.attempts += 1
        self.address = call.address

    async def relay(self) -> bool:
        if (sending := self._sending) is None or (call := sending.call) is None:
            raise RuntimeError("nothing has been dialled")
        sending.call, replay, rules = None, sending.replay, self.current_rules()
        pass_trailers = not (self.approval or self.pay or rules.reads_headers)
        switched = self._after_upgrade if self.request.upgrade is not None else None
        on_heard, head_bytes = replay.forget if replay else None, size_of_head(self.outgoing)
        transfer = Transfer(self.exchange, call, self, pass_trailers, self.filters, on_heard, switched, head_bytes)
        body = replay or sending.body
        if form_overrides.may_override(rules, self.outgoing):
            body = WatchedForm(body, self.outgoing, self._check_override, self.is_form_checked)
        try:
            idle_timeout = rules.idle_timeout(self.verdict)
            await transfer.run(sending.route.request, body, idle_timeout, self.upload.uninvited)
        except asyncio.CancelledError:
            if not transfer.is_answered:
                self.error = self.error or ABANDONED
            raise
        except UpstreamFailed as error:
            if sending.attempts < limits.SEND_ATTEMPTS and self._may_send_again(sending, call, error):
                return False
            if isinstance(error, TlsFailed) and sending.route.handshake is None:
                raise TlsFailed(rules.with_passthrough_advice(str(error))) from None
            raise
        # Some servers, nginx among them, finish the handshake without a client certificate and refuse in HTTP.
        was_refused = self.status in _WITHOUT_CERTIFICATE and isinstance(call, FirstCall) and call.wanted_certificate
        if was_refused and sending.route.handshake is None and not sending.route.request.values_of(b"authorization"):
            self.error = rules.with_passthrough_advice(f"{WANTS_CERTIFICATE}, and then answered {self.status}")
        if self.status in (401, 403) and self.secrets is not None:
            self.error = self.secrets.if_rejected or self.error
        return True

    async def answer(self, error: Exception) -> None:
        match error:
            case Abandoned():
                return
            case Refused():
                reply = await refusal_for(self.exchange, self.upload, error.verdict, self.approval)
            case ClientFailed():
                reply = replies.failure_response(408 if error.timed_out else 400, str(error))
            case UpstreamFailed():
                status = 504 if error.timed_out else 502
                members = self.content.failure(status, f"gatekeeper: {error}") if self.content else {}
                reply = replies.failure_response(status, str(error), members)
            case _ if is_expected(error):
                reply = replies.failure_response(503, str(error))
            case _:
                reply = replies.failure_response(500, INTERNAL_ERROR)
        self.upload.release()
        await replies.send_reply(self.exchange, reply)

    def close(self) -> None:
        if (sending := self._sending) is not None:
            if sending.call is not None:
                self.error = self.error or ABANDONED
                sending.call.release(complete=False)
            if sending.replay is not None:
                sending.replay.forget()
        self._sending, self.filters, self.judge_messages = None, (), None

    def release(self) -> None:
        self.upload.release()
        if self.on_release is not None:
            self.on_release()
        self.package_filter = self.on_release = None

    def _plan(self) -> _Sending:
        """Settle what is sent, and on which connections. The request is that of `secrets`, if there are any."""
        request, verdict, exchange = self.outgoing, self.verdict, self.exchange
        body, rules, was_asked = self.upload.body(), self.current_rules(), self.approval is not None
        if self.pay is not None and not body.sized:
            body = MeteredBody(body, self.pay)
        request = self.secrets.request if self.secrets else request
        forwarded = self.is_forwarded
        http2 = exchange.multiplexed and not forwarded
        handshake = self.secrets.handshake if self.secrets else None
        key = self.origin, verdict.credential, self.policy.compiled.digest, handshake
        if exchange.session.is_bound(request.headers):
            # Its login must hold under the host's other rules too, if they would have chosen the same address.
            reach = frozenset((rule.spec.connect_to, rule.spec.private) for rule in rules.deciding(verdict))
            route = Route(
                request, http2, forwarded, (key, reach, forwarded, exchange.session), exchange.session, handshake
            )
        else:
            # A grant is spent by now, so an approved request does not risk a connection that has gone stale.
            # The rules are part of the key, since their `private` and `connect_to` chose the address.
            route = Route(request, http2, forwarded, None if was_asked else (key, verdict.rules), None, handshake)
        # Only HTTP/2 can say that a request was not taken.
        replay = Replay(body, self.pool.quotas.replay_bytes) if http2 and not was_asked else None
        return _Sending(route, body, replay, request.method in _SAFE_METHODS and body.done and not was_asked)

    def _after_upgrade(self, from_client: Body, to_client: Sink) -> Body:
        judged = self.judge_messages(from_client, to_client) if self.judge_messages else from_client
        return MeteredBody(judged, self.pay) if self.pay else judged

    def _check_override(self, method: str) -> None:
        content = self.upload.content_of(self.request)
        form_overrides.check_override(self.current_rules(), content, self.verdict, method)

    def _may_send_again(self, sending: _Sending, call: Call, error: UpstreamFailed) -> bool:
        """Whether the server cannot have acted on the request, or no harm is done if it has."""
        if isinstance(error, NotTaken):
            if sending.replay is None or not sending.replay.rewind():
                return False
            if isinstance(error, Http1Required):
                sending.route = replace(sending.route, http2=False)
            sending.may_reuse, self.error = True, str(error)
            return True
        is_stale = call.reused and not call.heard and not error.timed_out
        if (sending.is_repeatable and is_stale) or isinstance(error, NotSent):
            sending.may_reuse, self.error = False, "the server had closed the idle connection"
            return True
        return False
