"""What callers send and get back."""

from dataclasses import dataclass
from enum import StrEnum


class Reason(StrEnum):
    """Why a call was allowed or denied."""

    OK = "REASON_OK"
    OVER_LIMIT = "REASON_OVER_LIMIT"
    OVER_SHARE = "REASON_OVER_SHARE"
    COST_TOO_LARGE = "REASON_COST_TOO_LARGE"
    TOO_MANY_KEYS = "REASON_TOO_MANY_KEYS"
    UNAVAILABLE = "REASON_UNAVAILABLE"
    FENCED = "REASON_FENCED"
    DEGRADED = "REASON_DEGRADED"
    SHADOW = "REASON_SHADOW"
    BLOCKED = "REASON_BLOCKED"


@dataclass(frozen=True)
class Check:
    """A cost to charge to one key of one policy. A cost of 0 only looks."""

    policy: str
    key: str
    cost: int = 1


@dataclass(frozen=True)
class Budget:
    """One key of one policy, which is not a concurrency limit."""

    policy: str
    key: str


@dataclass(frozen=True)
class Decision:
    """The answer to one check. It is true if the check was allowed."""

    allowed: bool
    reason: Reason
    limit: int = 0
    remaining: int = 0
    reset_at_ms: int = 0
    """When all of the limit is back, in Unix milliseconds on the coordinator's clock."""
    retry_after: float = 0
    """Seconds to wait. It is 0 if the call was allowed, or never can be."""
    concurrent: bool = False
    """Marks a concurrency policy among the checks of a permit."""

    def __bool__(self) -> bool:
        return self.allowed


@dataclass(frozen=True)
class Outcome:
    """The answer to checks that stand or fall together. It is true if they were charged."""

    allowed: bool
    decisions: tuple[Decision, ...]
    """Whether each check fitted, in order. A denied call may have some that did."""

    def __bool__(self) -> bool:
        return self.allowed


@dataclass(frozen=True)
class Debit:
    """How much of a cost was granted. It is true if that was all of it."""

    granted: int
    decision: Decision

    def __bool__(self) -> bool:
        return self.decision.allowed


@dataclass(frozen=True)
class Settlement:
    """What went back, what was taken on top of the reservation, and what could not be paid."""

    refunded: int
    charged: int
    shortfall: int


class Error(Exception):
    """The base of this package's errors. Raised as itself for a refused token or certificate, for example."""


class Invalid(Error, ValueError):
    """The input is malformed, or past a limit. Nothing was spent."""


class NotFound(Error):
    """The agent does not know the policy, reservation or permit."""


class Unavailable(Error):
    """The agent gave no answer. Only settle raises this, and it is safe to repeat."""


class PermitLost(Error):
    """A permit could not be renewed, so its work must stop."""


class Denied(Error):
    """A permit or reservation was refused. `decision` says why."""

    def __init__(self, decision: Decision) -> None:
        super().__init__(decision)
        self.decision = decision
