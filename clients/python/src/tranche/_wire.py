"""The agent's JSON. Requests are validated here, so that bad input is not mistaken for an outage."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

from ._model import Budget, Check, Decision, Error, Invalid, NotFound, Outcome, Reason, Unavailable

Message = dict[str, Any]

MAX_TEXT_BYTES = 1024
MAX_COST = 10**15
MAX_CHECKS = 1000


class NeedsPermit(Invalid):
    """A concurrency policy was named in a call that cannot hold a permit."""


def _invalid(problem: str) -> Invalid:
    return Invalid(f"invalid argument: {problem}")


def _text(what: str, text: str) -> str:
    if not isinstance(text, str):
        raise _invalid(f"a {what} is a str, not {type(text).__name__}")
    # A surrogate stands for one byte that was not UTF-8.
    encoded = text.encode(errors="replace")
    if not 0 < len(encoded) <= MAX_TEXT_BYTES:
        raise _invalid(f"a {what} has 1 to {MAX_TEXT_BYTES} bytes, not {len(encoded)}")
    if encoded.decode() != text:
        raise _invalid(f"the {what} is not UTF-8")
    return text


def encode_cost(cost: int) -> str:
    if not isinstance(cost, int) or isinstance(cost, bool):
        raise _invalid(f"a cost is an int, not {type(cost).__name__}")
    if not 0 <= cost <= MAX_COST:
        raise _invalid(f"the cost {cost} is outside 0 to 10^15")
    return f"{cost:d}"


def encode_budget(budget: Budget | Check) -> Message:
    if not isinstance(budget, Budget | Check):
        raise _invalid(f"a budget is a Budget(policy, key), not {type(budget).__name__}")
    return {"policy": _text("policy name", budget.policy), "key": _text("key", budget.key)}


def encode_check(check: Check) -> Message:
    if not isinstance(check, Check):
        raise _invalid(f"a check is a Check(policy, key), not {type(check).__name__}")
    return {**encode_budget(check), "cost": encode_cost(check.cost)}


def encode_checks(checks: Sequence[Check]) -> Message:
    if not 0 < len(checks) <= MAX_CHECKS:
        raise _invalid(f"a call has 1 to {MAX_CHECKS} checks, not {len(checks)}")
    return {"checks": [encode_check(check) for check in checks]}


def decode_decision(message: Message) -> Decision:
    allowed = message.get("allowed") is True
    try:
        reason = Reason(message.get("reason", ""))
    except ValueError:  # It is from a later release.
        reason = Reason.OK if allowed else Reason.OVER_LIMIT
    return Decision(
        allowed,
        reason,
        limit=int(message.get("limit", 0)),
        remaining=int(message.get("remaining", 0)),
        reset_at_ms=int(message.get("resetAtMs", 0)),
        retry_after=int(message.get("retryAfterMs", 0)) / 1000,
        concurrent=message.get("concurrent") is True,
    )


def decode_outcome(message: Message, checks: int) -> Outcome:
    decisions = tuple(map(decode_decision, message.get("decisions", ())))
    if len(decisions) != checks:
        raise Error(f"the agent answered {checks} checks with {len(decisions)} decisions")
    return Outcome(message.get("allowed") is True, decisions)


def decode_reply(status: int, body: bytes) -> Message:
    """Returns a successful reply, and raises for any other."""
    reply = None
    with contextlib.suppress(ValueError):
        reply = json.loads(body)
    if not isinstance(reply, dict):
        reply = {}
    elif status == 200:
        return reply
    code, message = reply.get("code"), str(reply.get("message", f"HTTP status {status} with {body[:100]!r}"))
    if code == "invalid_argument":
        raise (NeedsPermit if "needs a permit" in message else Invalid)(message)
    if code == "not_found":
        raise NotFound(message)
    # Waiting does not cure a wrong URL or token, or the agent's bound on reservations and permits.
    if "too many open" in message or status == 501 or (300 <= status < 500 and status not in (408, 429, 499)):
        raise Error(f"the agent refused the call: {message}")
    raise Unavailable(message)
