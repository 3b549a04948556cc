"""The client for asyncio."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Self

from ._agent import Agent, Token
from ._model import Budget, Check, Debit, Decision, Outcome, Settlement
from ._permit import Hold, Permit, acquire_or_raise
from ._reservation import Reserved, reserve
from ._runtime import Tasks


@asynccontextmanager
async def stopped_by_loss(hold: Hold, *, only_if_blocked: bool = False) -> AsyncIterator[None]:
    """Cancels the block when the permit is lost, and raises PermitLost from it."""
    scope = asyncio.timeout(None)

    def cancel() -> None:
        if (hold.blocked or not only_if_blocked) and not scope.expired():
            scope.reschedule(0)

    try:
        async with scope:
            hold.on_loss = cancel
            if hold.lost:
                cancel()
            yield
    except TimeoutError:
        if scope.expired():
            raise hold.loss() from None
        raise
    finally:
        hold.on_loss = lambda: None


class AsyncReservation(Reserved):
    """Reservation, for asyncio."""

    async def debit(self, cost: int) -> Debit:
        """Takes as much of cost as is left, from the reservation first and then from its budgets."""
        return await self._booking.debit(cost)

    async def settle(self, cost: int) -> Settlement:
        """Closes the reservation at its true total cost, debits included. Only the first call counts."""
        return await self._booking.settle(cost)


class AsyncClient:
    """Client, for asyncio. It may be made before there is an event loop, and used from several."""

    def __init__(self, url: str, *, token: Token = None, tls: ssl.SSLContext | None = None, timeout: float = 2) -> None:
        self._tasks = Tasks()
        self._agent = Agent(self._tasks, url, token, tls, timeout)

    async def check(self, policy: str, key: str, cost: int = 1) -> Decision:
        """Spends cost from the key's budget if it fits. A cost of 0 only looks."""
        return await self._agent.check(Check(policy, key, cost))

    async def check_all(self, *checks: Check) -> Outcome:
        """Charges all of the checks, or none."""
        return await self._agent.check_all(checks)

    async def debit(self, policy: str, key: str, cost: int) -> Debit:
        """Takes as much of cost as the key has left."""
        return await self._agent.debit(Check(policy, key, cost))

    @asynccontextmanager
    async def permit(self, *checks: Check) -> AsyncIterator[Permit]:
        """Is Client.permit, but if the permit is lost the block is cancelled and raises PermitLost."""
        hold, permit = await acquire_or_raise(self._agent, checks)
        try:
            async with stopped_by_loss(hold):
                yield permit
        finally:
            await hold.release()

    @asynccontextmanager
    async def reserve(
        self,
        policy: str,
        key: str,
        cost: int = 0,
        *,
        predicted_cost: int = 0,
        also: Sequence[Budget] = (),
        checks: Sequence[Check] = (),
    ) -> AsyncIterator[AsyncReservation]:
        """Is Client.reserve, but if its permit is lost the block is cancelled and raises PermitLost."""
        booking = await reserve(self._agent, Check(policy, key, cost), predicted_cost, also, checks)
        try:
            async with stopped_by_loss(booking.hold):
                yield AsyncReservation(booking)
        finally:
            await booking.close()

    async def aclose(self) -> None:
        """Waits for the releases and refunds of cancelled calls, and closes the connections."""
        self._agent.pool.close()
        await self._tasks.drain()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
