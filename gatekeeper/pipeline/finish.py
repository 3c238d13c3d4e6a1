"""The last step. However a crossing ends, it leaves its records here, and its client is told.

A crossing has a record of its verdict, and one that was allowed also has a record of its outcome. If the verdict has
not been recorded when it ends, this is what is written:

    It was refused                         the refusal
    It failed, or was abandoned, dialling  the `allow`, and an outcome with the error
    It failed sooner                       a low `deny`, with the error as its reason
    It was abandoned sooner                the verdict that it had or would have had

The last two are left out if the crossing has no `owes_record`.
"""

import asyncio
import logging
from collections.abc import Awaitable
from functools import partial

from msgspec import Struct

from gatekeeper.audit.head import RecordNotWritten
from gatekeeper.audit.recorder import Attempt, Recorder
from gatekeeper.core.errors import ClientFailed
from gatekeeper.ipc.channel import Peer
from gatekeeper.ipc.messages.traffic import Dialled
from gatekeeper.net.fairness import uninterrupted
from gatekeeper.net.quotas import Quotas
from gatekeeper.pipeline.abandoned import AbandonedCrossings
from gatekeeper.pipeline.active import ActiveCrossings
from gatekeeper.pipeline.control_calls import DialClient
from gatekeeper.pipeline.crossing import ABANDONED, INTERNAL_ERROR, Abandoned, Crossing, is_expected
from gatekeeper.policy.model import Refused, Verdict

_log = logging.getLogger(__name__)


class Finisher:
    """Ends one sandbox's crossings."""

    def __init__(
        self, recorder: Recorder, active: ActiveCrossings, dialer: DialClient, control: Peer, quotas: Quotas
    ) -> None:
        self._recorder = recorder
        self._active = active
        self._dialer = dialer
        self._abandoned = AbandonedCrossings(control, quotas)

    def finishing(self, crossing: Crossing) -> "_Finishing":
        """A context that finishes a crossing when it is left. Only a cancellation is raised out of it."""
        return _Finishing(self, crossing)

    async def finish(self, crossing: Crossing, error: BaseException | None) -> bool:
        """Record how a crossing ended, and answer its client. Gives True if the error has been dealt with."""
        self._active.remove(crossing)
        try:
            try:
                match error:
                    case None:
                        if (
                            crossing.error is not None and crossing.status is not None
                        ):  # a response that needs explaining
                            self._recorder.report_failure(crossing)
                    case Refused():
                        self._record_refusal(crossing, error)
                    case asyncio.CancelledError() | Abandoned() | ClientFailed():
                        await self._record_abandoned(crossing, error)
                    case Exception():
                        self._record_failure(crossing, error)
            finally:
                crossing.close()
                self._recorder.finished(crossing)
                if (meter := crossing.model_meter) is not None:
                    crossing.model_meter = None
                    meter.finish()
            if isinstance(error, Exception):
                await self._recorder.written()
                await crossing.answer(error)
        finally:
            self._active.requests.discard(crossing)
            crossing.release()
            crossing.pay = crossing.dialling = None  # each can lead back to the crossing, and so delay freeing it
        return isinstance(error, Exception)

    def _record_refusal(self, attempt: Attempt, refused: Refused) -> None:
        attempt.address = refused.address
        self._recorder.refused(attempt, refused.verdict)
        if attempt.record is not None:
            attempt.error = refused.verdict.reason

    def _record_failure(self, crossing: Crossing, error: Exception) -> None:
        """One that failed at its dial was allowed. One that failed sooner was stopped, though by no rule."""
        crossing.error, verdict = str(error) if is_expected(error) else INTERNAL_ERROR, crossing.verdict
        if not is_expected(error):
            _log.error("a crossing failed", exc_info=error)
        if crossing.record is None and crossing.owes_record and not isinstance(error, RecordNotWritten):
            if crossing.dialling is not None:
                self._record_unsent(crossing, verdict)
            else:
                stopped = Verdict("deny", crossing.error, verdict.rules, verdict.credential, "low")
                self._recorder.refused(crossing, stopped)
        self._recorder.report_failure(crossing)

    async def _record_abandoned(self, crossing: Crossing, error: BaseException) -> None:
        if isinstance(error, ClientFailed):
            crossing.error = f"the client failed: {error}"
        if crossing.record is not None:
            return
        if crossing.dialling is not None:
            attempt = Attempt(**{name: getattr(crossing, name) for name in Attempt.__struct_fields__})
            self._dialer.abandon(crossing.dialling, partial(self._record_abandoned_dial, attempt, crossing.verdict))
        elif crossing.owes_record:
            await uninterrupted(self._record_late_verdict(crossing))

    async def _record_late_verdict(self, crossing: Crossing) -> None:
        verdict = await self._abandoned.verdict_on(crossing)
        if verdict.decision == "allow":
            self._record_unsent(crossing, verdict)
        else:
            self._recorder.refused(crossing, verdict)

    def _record_abandoned_dial(self, attempt: Attempt, verdict: Verdict, dialling: asyncio.Task[Dialled]) -> None:
        if not dialling.cancelled():
            if isinstance(error := dialling.exception(), Refused):
                self._record_refusal(attempt, error)
                return
            if error is None:
                attempt.address = dialling.result().address
                dialling.result().socket.close()
        self._record_unsent(attempt, verdict)
        self._recorder.finished(attempt)

    def _record_unsent(self, attempt: Attempt, verdict: Verdict) -> None:
        """Record the verdict on a crossing that was allowed, and of which nothing will be sent."""
        attempt.error = attempt.error or ABANDONED
        self._recorder.allowed_already(attempt, verdict)


class _Finishing(Struct):
    """The context manager that `Finisher.finishing` gives."""

    finisher: Finisher
    crossing: Crossing

    async def __aenter__(self) -> None:
        return

    def __aexit__(self, _: object, error: BaseException | None, __: object) -> Awaitable[bool]:
        return self.finisher.finish(self.crossing, error)
