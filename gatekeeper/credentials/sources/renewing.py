"""A value that expires, such as a token: fetched once for all who wait, and again before it runs out."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple

from gatekeeper.core.errors import GatekeeperError
from gatekeeper.core.tasks import OUTAGE_SECONDS, Job
from gatekeeper.credentials.sources.shared import Fetched, SharedValue

_RENEW_SHARE, _RENEW_SECONDS = 0.25, 300.0  # before its end, whichever is less
_SPARE_SHARE, _SPARE_SECONDS = 0.05, 30.0  # for the request's way to the server
_RETRY_SECONDS = 1.0  # so that a sandbox's requests cannot hammer a source that is down
_TRUSTED_SECONDS = 5.0  # a sandbox can provoke a 401, and GitHub refuses a token in its first seconds

_boot_clock = partial(time.clock_gettime, time.CLOCK_BOOTTIME)  # it counts the time that a host is suspended


class Lease[T](NamedTuple):
    """A value, and for how long it is good."""

    value: T
    seconds: float


class Renewing[T]:
    """Holds a value, and fetches the next before it expires. With `shared`, one that another broker fetched will do."""

    def __init__(
        self,
        fetch: Callable[[], Awaitable[Lease[T]]],
        clock: Callable[[], float] = _boot_clock,
        shared: SharedValue[T] | None = None,
    ) -> None:
        self._shared = shared
        self._adopted: Fetched[T] | None = None
        self._fetch = fetch
        self._clock = clock
        self._held: Lease[T] | None = None
        self._fetched = self._renew_at = self._expires = self._retry_at = -math.inf
        self._doubted = False
        self._attempt: asyncio.Task[Lease[T] | Exception] | None = None

    async def get(self) -> T:
        """Give the value. Raises what the fetch raised, once no earlier value is still good."""
        if self._shared is not None:
            await self._adopt(self._shared)
        held, now = self._held, self._clock()
        if held is not None and now < self._renew_at:
            return held.value
        attempt = self._attempt
        if attempt is None or (attempt.done() and now >= self._retry_at):
            attempt = self._attempt = asyncio.create_task(self._try())
        if held is not None and now < self._expires and not self._doubted:
            return held.value
        outcome = await asyncio.shield(attempt)
        if not isinstance(outcome, Exception):
            return outcome.value
        if held is not None and self._clock() < self._expires:
            return held.value
        raise outcome.with_traceback(None)

    @property
    def last(self) -> T | None:
        """The latest value that was fetched, even if it has expired."""
        return None if self._held is None else self._held.value

    async def shared_values(self) -> Sequence[T]:
        """The last few values that any broker fetched, if there are several brokers. Nothing is fetched."""
        if self._shared is not None:
            await self._adopt(self._shared)
        return self._adopted.values if self._adopted else ()

    def doubt(self) -> None:
        """Note that a server refused the value. The next caller waits for a new one, and falls back on this."""
        if self._clock() >= self._fetched + _TRUSTED_SECONDS:
            self._doubted, self._renew_at = True, -math.inf

    async def keep_fresh(self, name: str) -> None:
        """Renew for ever, also while nobody asks. `name` is what `status` calls the work if it keeps failing."""
        with Job(name, OUTAGE_SECONDS) as job:
            while True:
                try:
                    await self.get()
                    job.succeeded()
                except Exception as error:  # any other error's text could quote the value
                    job.failed(str(error) if isinstance(error, GatekeeperError) else type(error).__name__)
                    await asyncio.sleep(5 * _RETRY_SECONDS)
                left = self._expires - self._clock()
                await asyncio.sleep(min(max(self._renew_at - self._clock(), left / 8, 0.05), 60.0))

    async def _adopt(self, shared: SharedValue[T]) -> None:
        if (found := await shared.look()) is not None and found is not self._adopted:
            self._adopted, self._doubted = found, False
            self._hold(Lease(found.values[-1], found.seconds), found.began, found.ended)
        elif shared.is_alone:
            self._shared = None

    async def _try(self) -> Lease[T] | Exception:
        if (shared := self._shared) is None:
            return await self._try_alone()
        async with shared.turn():
            await self._adopt(shared)
            if self._held is not None and self._clock() < self._renew_at:
                return self._held
            began = self._clock()
            if not isinstance(outcome := await self._try_alone(), Exception):
                self._adopted = shared.publish(outcome.value, began, self._fetched, outcome.seconds)
            return outcome

    async def _try_alone(self) -> Lease[T] | Exception:
        began = self._clock()
        try:
            lease = await self._fetch()
        except Exception as error:
            self._retry_at = self._clock() + _RETRY_SECONDS
            return error
        finally:
            self._doubted = False
        self._hold(lease, began, self._clock())
        return lease

    def _hold(self, lease: Lease[T], began: float, ended: float) -> None:
        self._held, self._fetched, self._retry_at = lease, ended, -math.inf
        self._renew_at = began + lease.seconds - min(lease.seconds * _RENEW_SHARE, _RENEW_SECONDS)
        self._expires = began + lease.seconds - min(lease.seconds * _SPARE_SHARE, _SPARE_SECONDS)
