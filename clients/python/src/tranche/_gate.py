"""What the ASGI and the WSGI middleware share: charging a request to its limits."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from . import _answer
from ._address import Proxies
from ._agent import Agent, SparseLog
from ._answer import Fields
from ._model import Check, Error, Invalid, Outcome, Reason
from ._permit import Hold, acquire
from ._wire import NeedsPermit


@dataclass(frozen=True)
class Request:
    """What a key, cost or skip function is given."""

    method: str
    path: str
    address: str
    """The key of the client's address, behind any trusted proxies."""
    header: Callable[[str], str]
    """Gives a header's value, read as UTF-8, or "" if the request has none."""
    raw: Mapping[str, Any]
    """The ASGI scope or the WSGI environ."""


Key = Callable[[Request], str]
Cost = Callable[[Request], int]
Skip = Callable[[Request], bool]


@dataclass(frozen=True)
class Limit:
    """A policy with a key or cost of its own. What it leaves out is the middleware's."""

    policy: str
    key: Key | None = None
    cost: Cost | None = None


@dataclass(frozen=True)
class Answer:
    """What to do with a request. A status of 0 lets it go ahead."""

    status: int = 0
    message: str = ""
    fields: Fields = field(default_factory=list)
    hold: Hold | None = None

    def plain_text(self) -> tuple[Fields, bytes]:
        body = f"{self.message}\n".encode(errors="replace")
        kind = [("Content-Type", "text/plain; charset=utf-8"), ("X-Content-Type-Options", "nosniff")]
        return [*self.fields, *kind, ("Content-Length", str(len(body)))], body


def loss(hold: Hold) -> Answer:
    """The answer to a request that lost its permit before its response began."""
    if hold.blocked:
        return Answer(403, _answer.BLOCKED_MESSAGE)
    return Answer(503, "the call lost its place under the concurrency limit")


def text(raw: bytes) -> str:
    """Keeps bytes that are not UTF-8, so that a key with them is refused rather than confused with another."""
    return raw.decode(errors="surrogateescape")


class Gate:
    """Admits requests to one application."""

    def __init__(
        self,
        agent: Agent,
        limits: Sequence[str | Limit],
        key: Key | None,
        cost: Cost | None,
        skip: Skip | None,
        trusted_proxies: Iterable[str],
        fail_open: bool,
    ) -> None:
        if isinstance(limits, str) or not limits:
            raise Invalid('limits must list one or more policies, such as ["api"]')
        self.proxies, self.fail_open = Proxies(trusted_proxies), fail_open
        self._agent, self._skip = agent, skip
        self._limits = [Limit(limit) if isinstance(limit, str) else limit for limit in limits]
        self._key: Key = key or (lambda request: request.address)
        self._cost: Cost = cost or (lambda _: 1)
        self._errors = SparseLog(logging.ERROR)
        self._concurrent = False

    async def admit(self, request: Request) -> Answer:
        """The caller must release the answer's hold, if it has one."""
        if self._skip and self._skip(request):
            return Answer()
        key, cost = self._key(request), self._cost(request)
        checks = [
            Check(limit.policy, limit.key(request) if limit.key else key, limit.cost(request) if limit.cost else cost)
            for limit in self._limits
        ]
        try:
            hold, outcome = await self._decide(checks)
        except Invalid as error:
            return Answer(400, f"cannot apply the rate limit: {error}")
        except Error as error:
            # The cause names internal addresses, so it is for the log and not the caller.
            self._errors.note("the rate limiter failed", error)
            return Answer(500, "the rate limiter failed")
        deciding = _answer.deciding(outcome.decisions)
        if deciding.reason == Reason.UNAVAILABLE and self.fail_open:
            return Answer()
        fields = _answer.fields([check.policy for check in checks], outcome.decisions)
        if not outcome:
            return Answer(*_answer.refusal(deciding), fields)
        return Answer(fields=fields, hold=hold)

    async def _decide(self, checks: list[Check]) -> tuple[Hold | None, Outcome]:
        """Asks for a permit only while a policy is known to need one, as a plain check is cheaper."""
        if not self._concurrent:
            with contextlib.suppress(NeedsPermit):
                if len(checks) > 1:
                    return None, await self._agent.check_all(checks)
                decision = await self._agent.check(checks[0])
                return None, Outcome(decision.allowed, (decision,))
        try:
            hold, outcome = await acquire(self._agent, checks)
        except Error:
            self._concurrent = False  # The agent may have been rolled back to release 1, which has no permits.
            raise
        self._concurrent = any(decision.concurrent for decision in outcome.decisions)
        return hold if hold.id else None, outcome
