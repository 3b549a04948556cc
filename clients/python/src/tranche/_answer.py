"""The status, message and header fields for a request's decisions. They match the Go middleware's."""

import contextlib
import math
import time
from collections.abc import Iterable, Sequence
from urllib.parse import quote

from ._model import Decision, Reason

Fields = list[tuple[str, str]]

LARGEST_INTEGER = 999_999_999_999_999  # in a Structured Field
BLOCKED_MESSAGE = "access is blocked"

_SINGLE_VALUES = {"ratelimit-limit", "ratelimit-remaining", "ratelimit-reset"}
# In an outage the budget is not known, a blocked key has none, and a shadow must not make callers slow down.
_NO_BUDGET = {Reason.UNAVAILABLE, Reason.FENCED, Reason.DEGRADED, Reason.SHADOW, Reason.BLOCKED}
# An outage is below every other denial, so that failing open admits no call that a limit refused.
_RANKS = {Reason.UNAVAILABLE: 2, Reason.FENCED: 3, Reason.COST_TOO_LARGE: 5, Reason.BLOCKED: 6}


def deciding(decisions: Iterable[Decision]) -> Decision:
    """The denial that is hardest to get past, or else the decision with the least left."""

    def rank(decision: Decision) -> tuple[int, float]:
        if decision.allowed:
            return decision.reason not in _NO_BUDGET, -decision.remaining
        return _RANKS.get(decision.reason, 4), decision.retry_after

    return max(decisions, key=rank)


def refusal(denial: Decision) -> tuple[int, str]:
    match denial.reason:
        case Reason.BLOCKED:
            return 403, BLOCKED_MESSAGE
        case Reason.UNAVAILABLE | Reason.FENCED:
            return 503, "the rate limiter is unavailable"
        case Reason.COST_TOO_LARGE if denial.limit == 0:
            return 429, "the rate limit is 0, so no request is allowed"
        case Reason.COST_TOO_LARGE:
            return 429, "the request costs more than the rate limit allows"
    return 429, "too many requests at once" if denial.concurrent else "rate limit exceeded"


def fields(policies: Sequence[str], decisions: Sequence[Decision]) -> Fields:
    """Retry-After, and the fields of the IETF draft "RateLimit header fields for HTTP", old and new."""
    main, now = deciding(decisions), time.time()
    result = [("Retry-After", str(wait))] if (wait := _retry_seconds(main)) else []
    if main.reason in _NO_BUDGET:
        return result
    result += [("RateLimit-Limit", _amount(main.limit)), ("RateLimit-Remaining", _amount(main.remaining))]
    # Permits come back when work ends, so there is no time to name.
    if not main.concurrent:
        result.append(("RateLimit-Reset", str(_reset_seconds(main, now))))
    quotas, remainders = [], []
    for policy, decision in zip(policies, decisions, strict=True):
        if decision.reason not in _NO_BUDGET:
            name = '"' + quote(policy, safe="$&+:=@") + '"'
            unit = ';qu="concurrent-requests"' if decision.concurrent else ""
            reset = "" if decision.concurrent else f";t={_reset_seconds(decision, now)}"
            quotas.append(f"{name};q={_amount(decision.limit)}{unit}")
            remainders.append(f"{name};r={_amount(decision.remaining)}{reset}")
    return [*result, ("RateLimit-Policy", ", ".join(quotas)), ("RateLimit", ", ".join(remainders))]


def merge(outer: Fields, status: int, inner: Fields) -> Fields:
    """Adds a middleware's fields to those of a response, which may come from another middleware inside it.

    The two lists then name the policies of both. The single values describe the one that refused, or has less left.
    """
    ours, theirs = _remaining(outer), _remaining(inner)
    if theirs < math.inf and (status == 429 or theirs < ours):
        return _without_single_values(outer) + inner
    return outer + (_without_single_values(inner) if ours < math.inf else inner)


def _remaining(fields: Fields) -> float:
    with contextlib.suppress(KeyError, ValueError):
        return int({name.lower(): value for name, value in fields}["ratelimit-remaining"])
    return math.inf


def _without_single_values(fields: Fields) -> Fields:
    return [(name, value) for name, value in fields if name.lower() not in _SINGLE_VALUES]


def _amount(amount: int) -> str:
    return str(min(amount, LARGEST_INTEGER))


def _retry_seconds(decision: Decision) -> int:
    """Is 0 for a call that was allowed, or that no wait would help."""
    endless_block = decision.reason == Reason.BLOCKED and not decision.retry_after
    if decision.allowed or endless_block or decision.reason == Reason.COST_TOO_LARGE:
        return 0
    return max(math.ceil(decision.retry_after), 1)


def _reset_seconds(decision: Decision, now: float) -> int:
    return _retry_seconds(decision) or max(math.ceil(decision.reset_at_ms / 1000 - now), 0)
