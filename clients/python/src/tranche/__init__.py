"""Checks limits at a Tranche agent, from blocking code or asyncio.

A denial is a Decision, not an exception. So is an outage: while the agent is out of reach, checks
are denied with Reason.UNAVAILABLE. The context managers raise Denied, so that their body does not run.
"""

from ._address import address_key
from ._asgi import ASGIMiddleware
from ._async import AsyncClient, AsyncReservation
from ._blocking import Client, Reservation
from ._gate import Limit, Request
from ._model import (
    Budget,
    Check,
    Debit,
    Decision,
    Denied,
    Error,
    Invalid,
    NotFound,
    Outcome,
    PermitLost,
    Reason,
    Settlement,
    Unavailable,
)
from ._permit import Permit
from ._wsgi import WSGIMiddleware

__all__ = [
    "ASGIMiddleware",
    "AsyncClient",
    "AsyncReservation",
    "Budget",
    "Check",
    "Client",
    "Debit",
    "Decision",
    "Denied",
    "Error",
    "Invalid",
    "Limit",
    "NotFound",
    "Outcome",
    "Permit",
    "PermitLost",
    "Reason",
    "Request",
    "Reservation",
    "Settlement",
    "Unavailable",
    "WSGIMiddleware",
    "address_key",
]
