"""One sandbox's requests and tunnels that are under way, for a reload to review and a stop to wait for."""

import asyncio
import time
from copy import copy

from gatekeeper.lanes.stream import Stream
from gatekeeper.policy.content import Content
from gatekeeper.policy.judge import Judge
from gatekeeper.policy.model import Verdict
from gatekeeper.policy.revision import objection
from gatekeeper.policy.site import Site
from gatekeeper.records.recorder import Crossing, Recorder

_LOOK_SECONDS = 0.05


class Passages:
    def __init__(self, judge: Judge, recorder: Recorder) -> None:
        self._judge = judge
        self._recorder = recorder
        self._judged: dict[int, tuple[asyncio.Task[object] | None, Crossing, Site, Verdict, Content | None]] = {}

    def begin(self, crossing: Crossing, site: Site, verdict: Verdict, content: Content | None) -> None:
        """From the task that carries it."""
        self._judged[id(crossing)] = asyncio.current_task(), crossing, site, verdict, content

    def hand_over(self, crossing: Crossing) -> None:
        """It is still waited for, but the broker reviews it."""
        self._judged[id(crossing)] = None, *self._judged[id(crossing)][1:]

    def end(self, crossing: Crossing) -> None:
        self._judged.pop(id(crossing), None)

    def review(self) -> None:
        """End those that the policy no longer allows."""
        Stream.send_all_due()  # cancelling a task does not call back what it has flushed
        for task, crossing, site, verdict, content in list(self._judged.values()):
            if task and (refusal := objection(self._judge, site, verdict, content, crossing.address, time.time())):
                self.end(crossing)
                self._recorder.refused(copy(crossing), refusal)
                crossing.error = f"closed: {refusal.reason}"
                task.cancel()

    async def drain(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._judged and time.monotonic() < deadline:
            await asyncio.sleep(_LOOK_SECONDS)
