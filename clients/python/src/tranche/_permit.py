"""Permits under concurrency limits."""

import math
import os
import time
from collections.abc import Callable, Sequence

from . import _wire
from ._agent import Agent, outcome_of
from ._answer import deciding
from ._model import Check, Decision, Denied, Error, NotFound, Outcome, PermitLost, Reason
from ._wire import Message

# A permit counts as lost this part of its ttl early. That covers the drift of clocks and a late
# timer, and gives the work a moment to stop.
MARGIN_PARTS = 20
# A permit is renewed, and a failed renewal repeated, after this part of the time left.
RENEWAL_PARTS = 3
SHORTEST_RENEWAL_SECONDS = 0.05


class Hold:
    """Renews a permit until it is stopped or lost. With no id it holds nothing, and is never lost."""

    def __init__(self, agent: Agent, reply: Message, sent: float, renew_until: float = math.inf) -> None:
        self.id: str = reply.get("permit", "")
        self.blocked = False
        """The last renewal said that the key is blocked."""
        self.on_loss: Callable[[], None] = lambda: None
        self._agent, self._renew_until, self._pid = agent, renew_until, os.getpid()
        self._stopped, self._wake = False, agent.runtime.flag()
        self._margin, self._expiry, self._trouble = 0.0, -math.inf if self.id else math.inf, ""
        if self.id:
            self._extend(reply, sent)
            agent.runtime.spawn(self._keep())

    @property
    def lost(self) -> bool:
        return self._left() <= 0

    def loss(self) -> PermitLost:
        return PermitLost(f"the permit was lost: {self._trouble}")

    def lose(self, why: str) -> None:
        self._expiry, self._trouble = -math.inf, why
        self._wake.set()

    def stop(self) -> bool:
        """Ends the renewals. It is false the second time, and in a forked child, as the permit is its parent's."""
        if self._stopped or self._pid != os.getpid():
            return False
        self._stopped = True
        self._wake.set()
        return True

    async def release(self) -> None:
        if self.stop() and self.id:
            await self._agent.runtime.finish(self._agent.deliver("Release", {"permit": self.id}, self._expiry))

    def _left(self) -> float:
        return self._expiry - time.monotonic()

    def _extend(self, reply: Message, sent: float) -> None:
        # Counted from when the request left, so the agent's own expiry is later.
        lasts = int(reply.get("expiresInMs", 0)) / 1000
        self._margin = max(self._margin, lasts / MARGIN_PARTS)
        self._expiry = max(self._expiry, sent + lasts - self._margin)
        self.blocked = reply.get("reason") == Reason.BLOCKED
        self._trouble = "the key is blocked" if self.blocked else "it was not renewed in time"

    async def _keep(self) -> None:
        try:
            while not self._stopped and (left := self._left()) > 0:
                await self._wake.wait(min(max(left / RENEWAL_PARTS, SHORTEST_RENEWAL_SECONDS), left))
                if not (self._stopped or self.lost):
                    await self._renew()
        finally:
            if not self._stopped:
                self.lose(self._trouble)
                self.on_loss()

    async def _renew(self) -> None:
        sent = time.monotonic()
        if self._agent.pool.closed or sent > self._renew_until:
            self._trouble = "the client is closed" if self._agent.pool.closed else "its reservation has expired"
            return
        try:
            reply = await self._agent.call("Renew", {"permit": self.id}, within=max(self._left(), 0))
        except NotFound as error:
            self.lose(str(error))
        except Error as error:
            self._trouble = str(error)
        else:
            if not self.lost:
                self._extend(reply, sent)


class Permit:
    """A place under concurrency limits, which renews itself until its `with` block ends."""

    def __init__(self, hold: Hold, decisions: tuple[Decision, ...]) -> None:
        self._hold = hold
        self.decisions = decisions

    @property
    def lost(self) -> bool:
        """Whether someone else may have its place. This reads the clock, so it is right after a pause too."""
        return self._hold.lost

    def raise_if_lost(self) -> None:
        """Raises PermitLost if the work must stop. Blocking work should call this between steps."""
        if self._hold.lost:
            raise self._hold.loss()


async def acquire(agent: Agent, checks: Sequence[Check]) -> tuple[Hold, Outcome]:
    """If the caller is cancelled meanwhile, a permit that arrives later is released."""

    async def ask() -> tuple[Hold, Outcome]:
        sent = time.monotonic()
        reply = await agent.spend("Acquire", _wire.encode_checks(checks))
        outcome = outcome_of(reply, len(checks))
        hold = Hold(agent, reply or {}, sent)
        if hold.lost:
            await hold.release()
            return Hold(agent, {}, sent), outcome_of(None, len(checks))
        return hold, outcome

    return await agent.runtime.finish(ask(), undo=lambda got: got[0].release())


async def acquire_or_raise(agent: Agent, checks: Sequence[Check]) -> tuple[Hold, Permit]:
    hold, outcome = await acquire(agent, checks)
    if not outcome:
        raise Denied(deciding(outcome.decisions))
    return hold, Permit(hold, outcome.decisions)
