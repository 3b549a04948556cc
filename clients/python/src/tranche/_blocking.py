"""The client for blocking code."""

import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self

from ._agent import Agent, Token
from ._model import Budget, Check, Debit, Decision, Outcome, Settlement
from ._permit import Permit, acquire_or_raise
from ._reservation import Reserved, reserve
from ._runtime import Threads, block


class Reservation(Reserved):
    """Credit that is held until it is settled, or its `with` block ends."""

    def debit(self, cost: int) -> Debit:
        """Takes as much of cost as is left, from the reservation first and then from its budgets."""
        return block(self._booking.debit(cost))

    def settle(self, cost: int) -> Settlement:
        """Closes the reservation at its true total cost, debits included. Only the first call counts."""
        return block(self._booking.settle(cost))


class Client:
    """Calls one agent. Threads may share it, and it goes on working in a forked child.

    A token that is a function is called for each request, so that it can rotate. Without tls, an
    https URL trusts the system's authorities. A call is denied after timeout seconds with no answer.
    """

    def __init__(self, url: str, *, token: Token = None, tls: ssl.SSLContext | None = None, timeout: float = 2) -> None:
        self._agent = Agent(Threads(), url, token, tls, timeout)

    def check(self, policy: str, key: str, cost: int = 1) -> Decision:
        """Spends cost from the key's budget if it fits. A cost of 0 only looks."""
        return block(self._agent.check(Check(policy, key, cost)))

    def check_all(self, *checks: Check) -> Outcome:
        """Charges all of the checks, or none."""
        return block(self._agent.check_all(checks))

    def debit(self, policy: str, key: str, cost: int) -> Debit:
        """Takes as much of cost as the key has left."""
        return block(self._agent.debit(Check(policy, key, cost)))

    @contextmanager
    def permit(self, *checks: Check) -> Iterator[Permit]:
        """Holds a place under each concurrency policy and charges the other checks, or raises Denied.

        Nothing can interrupt blocking work, so it should call raise_if_lost between steps.
        """
        hold, permit = block(acquire_or_raise(self._agent, checks))
        try:
            yield permit
        finally:
            block(hold.release())

    @contextmanager
    def reserve(
        self,
        policy: str,
        key: str,
        cost: int = 0,
        *,
        predicted_cost: int = 0,
        also: Sequence[Budget] = (),
        checks: Sequence[Check] = (),
    ) -> Iterator[Reservation]:
        """Holds cost under this budget and those in also, and charges checks, or raises Denied.

        A cost of 0 holds the agent's learned estimate. A block that does not settle is settled at
        the sum of its debits, or if it made none at what it reserved.
        """
        booking = block(reserve(self._agent, Check(policy, key, cost), predicted_cost, also, checks))
        try:
            yield Reservation(booking)
        finally:
            block(booking.close())

    def close(self) -> None:
        """Closes the connections. Open permits are renewed no more, but can still be released."""
        self._agent.pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
