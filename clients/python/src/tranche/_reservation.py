"""Credit held for work whose cost is not known yet."""

import os
import threading
import time
from collections.abc import Sequence

from . import _wire
from ._agent import OUTAGE, Agent, debit_of
from ._model import Budget, Check, Debit, Denied, Invalid, Settlement
from ._permit import Hold, Permit
from ._wire import Message

# An agent forgets a reservation after this long, so one that is never settled must not keep its permit.
LIFETIME_SECONDS = 600
# How long the settlement at the end of a block is repeated in an outage.
SETTLING_SECONDS = 60


class Booking:
    """One open reservation."""

    def __init__(self, agent: Agent, reply: Message, sent: float) -> None:
        self.decision = _wire.decode_decision(reply.get("decision", {}))
        if not self.decision:
            raise Denied(self.decision)
        self.id: str = reply["reservation"]
        self.cost = int(reply.get("cost", 0))
        self.hold = Hold(agent, reply, sent, renew_until=sent + LIFETIME_SECONDS)
        self.permit = Permit(self.hold, (self.decision,))
        self._agent, self._pid, self._settled = agent, os.getpid(), False
        self._debited: int | None = None
        self._stated: int | None = None
        self._counting = threading.Lock()

    async def debit(self, cost: int) -> Debit:
        if self._stated is not None:
            raise Invalid("the reservation is settled")
        request = self._request(cost)
        self._count(0)  # If this first debit is cancelled, the block still pays only for what it was granted.
        reply = await self._agent.spend("Debit", request)
        debit = debit_of(reply)
        self._count(debit.granted)
        if reply and reply.get("permitLost"):
            self.hold.lose("the agent no longer has it")
        return debit

    async def settle(self, cost: int) -> Settlement:
        request, self._stated = self._request(cost), cost
        self.hold.stop()
        reply = await self._agent.call("Settle", request)
        self._settled = True
        return Settlement(*(int(reply.get(name, 0)) for name in ("refunded", "charged", "shortfall")))

    async def close(self, cost: int | None = None) -> None:
        """Settles, unless that is done. Work that stated no cost may have used all that it reserved."""
        self.hold.stop()
        if self._settled or self._pid != os.getpid():
            return
        self._stated = next(known for known in (cost, self._stated, self._debited, self.cost) if known is not None)
        deadline = time.monotonic() + SETTLING_SECONDS
        await self._agent.runtime.finish(self._agent.deliver("Settle", self._request(self._stated), deadline))

    def _count(self, granted: int) -> None:
        with self._counting:
            self._debited = (self._debited or 0) + granted

    def _request(self, cost: int) -> Message:
        return {"reservation": self.id, "cost": _wire.encode_cost(cost)}


async def reserve(
    agent: Agent, estimate: Check, predicted_cost: int, also: Sequence[Budget], checks: Sequence[Check]
) -> Booking:
    """If the caller is cancelled meanwhile, a reservation that arrives later is refunded."""
    request = {**_wire.encode_check(estimate), "predictedCost": _wire.encode_cost(predicted_cost)}
    if checks:
        request |= _wire.encode_checks(checks)
    if also:
        request["also"] = [_wire.encode_budget(budget) for budget in also]

    async def ask() -> Booking:
        sent = time.monotonic()
        if (reply := await agent.spend("Reserve", request)) is None:
            raise Denied(OUTAGE)
        booking = Booking(agent, reply, sent)
        if booking.hold.lost:
            await booking.close(0)
            raise Denied(OUTAGE)
        return booking

    return await agent.runtime.finish(ask(), undo=lambda booking: booking.close(0))


class Reserved:
    """What the blocking and the asyncio reservation share."""

    def __init__(self, booking: Booking) -> None:
        self._booking = booking
        self.id = booking.id
        self.cost = booking.cost
        """What is held: the cost that was asked for, or the agent's estimate."""
        self.decision = booking.decision
        self.permit = booking.permit
        """The place under any concurrency policy among the checks. With none, it is never lost."""
