"""What happens to one HTTP request, in the proxy and again in the broker: judge, ask, record, send."""

import logging
import time

from gatekeeper.errors import GatekeeperError
from gatekeeper.ipc.channel import Peer
from gatekeeper.ipc.wire import UpstreamFailed
from gatekeeper.lanes import replies
from gatekeeper.lanes.agreement import agreed_request
from gatekeeper.lanes.asking import Asker
from gatekeeper.lanes.exchange import Body, Exchange, Origin, WholeBody
from gatekeeper.lanes.stream import ClientFailed
from gatekeeper.lanes.transfer import Screen, Transfer
from gatekeeper.lanes.upstreams import Upstreams
from gatekeeper.policy.judge import Judge
from gatekeeper.policy.model import Refused, Request, Verdict
from gatekeeper.records.recorder import Crossing, Recorder

_log = logging.getLogger(__name__)
_SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS"})


class Relay:
    """One per sandbox and process. Proxy and broker each say in `dispatch` what they do with a verdict."""

    def __init__(self, judge: Judge, recorder: Recorder, control: Peer, upstreams: Upstreams) -> None:
        self.judge = judge
        self.recorder = recorder
        self.upstreams = upstreams
        self.asker = Asker(control, judge.sandbox.id, judge.policy.config.approvals.max_body)

    async def handle(self, exchange: Exchange, origin: Origin) -> None:
        """Whatever goes wrong, the client gets an answer or an abort, and the server nothing unjudged."""
        crossing = Crossing.of_request(origin.host, origin.port, exchange.head.method, exchange.head.target)
        try:
            await self.dispatch(exchange, agreed_request(exchange.head, origin), crossing)
            return
        except Refused as refused:
            crossing.address = refused.address
            self.recorder.refused(crossing, refused.verdict)
            reply = replies.refusal_response(refused.verdict, crossing.approval)
        except UpstreamFailed as error:
            crossing.error = str(error)
            self.recorder.failed(crossing)
            reply = replies.failure_response(504 if error.timed_out else 502, crossing.error)
        except ClientFailed as error:
            crossing.error = f"the client failed: {error}"
            reply = replies.failure_response(408 if error.timed_out else 400, str(error))
        except GatekeeperError as error:
            crossing.error = str(error)
            self.recorder.failed(crossing)
            reply = replies.failure_response(503, crossing.error)
        except Exception:
            _log.exception("a request failed")
            crossing.error = "gatekeeper failed internally"
            reply = replies.failure_response(500, crossing.error)
        finally:
            self.recorder.finished(crossing)
        await replies.send_reply(exchange, reply)

    async def dispatch(self, exchange: Exchange, request: Request, crossing: Crossing) -> None:
        raise NotImplementedError

    def verdict_on(self, request: Request) -> Verdict:
        """`allow` or `ask`. Raises Refused."""
        verdict = self.judge.site(request.host, request.port).judge_request(request, time.time())
        if verdict.decision == "deny":
            raise Refused(verdict)
        return verdict

    async def deliver(
        self,
        exchange: Exchange,
        request: Request,
        verdict: Verdict,
        crossing: Crossing,
        outgoing: Request,
        screen: Screen | None = None,
    ) -> None:
        """Send `outgoing`, which is the judged request with at most a credential added."""
        body: Body = exchange.body
        asked = verdict.decision == "ask"
        if asked:
            verdict, data = await self.asker.for_request(exchange, request, verdict, crossing)
            body = WholeBody(data, sized=body.sized)
        repeatable = request.method in _SAFE_METHODS and body.done and not asked
        silence = self.judge.site(request.host, request.port).silence(verdict)
        invite_body = exchange.head.expects_continue and not asked
        # A grant is spent by now, so an approved request does not risk a connection that has gone stale.
        call = None if asked else self.upstreams.reuse(request, verdict, repeatable=repeatable)
        while True:
            call = call or await self.upstreams.open(request, verdict, crossing, keep=not asked)
            crossing.address = call.address
            try:
                self.recorder.allowed(crossing, verdict)
            except GatekeeperError:
                call.release(complete=False)
                raise
            try:
                await Transfer(exchange, call, crossing, screen).run(outgoing, body, silence, invite_body=invite_body)
                return
            except UpstreamFailed as error:
                if not (repeatable and call.reused and not call.heard and not error.timed_out):
                    raise
            crossing.error = "the server had closed the idle connection; sent again"
            self.recorder.finished(crossing)
            crossing.error = crossing.record = call = None
