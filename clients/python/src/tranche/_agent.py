"""Calls to one agent, and what becomes of those that fail."""

import json
import logging
import math
import ssl
import time
from collections.abc import Callable, Sequence

from . import _wire
from ._http import Pool
from ._model import Check, Debit, Decision, Error, Invalid, Outcome, Reason, Unavailable
from ._runtime import Runtime
from ._wire import Message

Token = str | Callable[[], str] | None

OUTAGE = Decision(False, Reason.UNAVAILABLE, retry_after=0.25)
LOG_EVERY_SECONDS = 10
REDELIVERY_SECONDS = 1


class SparseLog:
    """Writes at most one line in LOG_EVERY_SECONDS."""

    def __init__(self, level: int) -> None:
        self._level, self._quiet_until = level, -math.inf

    def note(self, message: str, cause: Exception) -> None:
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + LOG_EVERY_SECONDS
            logging.getLogger("tranche").log(self._level, "%s: %r", message, cause)


class Agent:
    """Never repeats a call that spends, because one that went unanswered may have been charged."""

    def __init__(self, runtime: Runtime, url: str, token: Token, tls: ssl.SSLContext | None, timeout: float) -> None:
        if not (isinstance(timeout, int | float) and 0 < timeout <= 3600):
            raise Invalid(f"timeout is {timeout!r}; it must be above 0 and at most 3600 seconds")
        self.runtime, self.pool = runtime, Pool(runtime, url, tls)
        self._url, self._token, self._timeout = url, token, timeout
        self._outages, self._undelivered = SparseLog(logging.WARNING), SparseLog(logging.WARNING)

    async def call(self, method: str, request: Message, within: float = math.inf) -> Message:
        body = json.dumps(request, ensure_ascii=False).encode()
        path, token = f"/tranche.v1.LimiterService/{method}", self._current_token()
        try:
            status, reply = await self.pool.post(path, body, token, min(within, self._timeout))
        except (OSError, ValueError) as error:
            broke = isinstance(error, ssl.SSLEOFError | ssl.SSLZeroReturnError | ssl.SSLSyscallError)
            kind = Error if isinstance(error, ssl.SSLError) and not broke else Unavailable
            raise kind(f"agent {self._url}: {error}") from error
        return _wire.decode_reply(status, reply)

    def _current_token(self) -> str:
        try:
            token = (self._token() if callable(self._token) else self._token) or ""
        except Exception as error:
            # As an Error, it costs a permit one renewal rather than all of them.
            raise Error(f"cannot get the token: {error!r}") from error
        if not (isinstance(token, str) and token.isascii() and token.strip().isprintable()):
            raise Error("the token is not a str of printable ASCII")
        return token.strip()

    async def spend(self, method: str, request: Message) -> Message | None:
        """Returns None in an outage."""
        if self.pool.closed:
            raise Error("the client is closed")
        try:
            return await self.call(method, request)
        except Unavailable as error:
            self._outages.note("denying calls: the Tranche agent does not answer", error)
            return None

    async def deliver(self, method: str, request: Message, deadline: float) -> None:
        """Makes a call that is safe to repeat. In an outage, it goes on trying in the background."""

        async def attempt() -> bool:
            """Is false if the call should be made again."""
            try:
                await self.call(method, request)
            except Error as error:
                if isinstance(error, Unavailable) and time.monotonic() < deadline and not self.pool.closed:
                    return False
                self._undelivered.note(f"giving up on a {method}", error)
            return True

        async def repeat() -> None:
            while True:
                await self.runtime.flag().wait(REDELIVERY_SECONDS)  # Nothing sets the flag, so this sleeps.
                if await attempt():
                    return

        if not await attempt():
            self.runtime.spawn(repeat())

    async def check(self, check: Check) -> Decision:
        reply = await self.spend("Check", _wire.encode_check(check))
        return OUTAGE if reply is None else _wire.decode_decision(reply)

    async def check_all(self, checks: Sequence[Check]) -> Outcome:
        return outcome_of(await self.spend("CheckAll", _wire.encode_checks(checks)), len(checks))

    async def debit(self, check: Check) -> Debit:
        return debit_of(await self.spend("Debit", _wire.encode_check(check)))


def outcome_of(reply: Message | None, checks: int) -> Outcome:
    return Outcome(False, (OUTAGE,) * checks) if reply is None else _wire.decode_outcome(reply, checks)


def debit_of(reply: Message | None) -> Debit:
    if reply is None:
        return Debit(0, OUTAGE)
    return Debit(int(reply.get("granted", 0)), _wire.decode_decision(reply.get("decision", {})))
