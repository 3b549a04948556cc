"""Limits in front of an ASGI application."""

from collections.abc import Awaitable, Callable, Iterable, MutableMapping, Sequence
from typing import Any

from ._answer import Fields, merge
from ._async import AsyncClient, stopped_by_loss
from ._gate import Answer, Cost, Gate, Key, Limit, Request, Skip, loss, text
from ._model import PermitLost

Scope = MutableMapping[str, Any]
Event = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Event]]
Send = Callable[[Event], Awaitable[None]]
Application = Callable[[Scope, Receive, Send], Awaitable[None]]

_OPENINGS = ("http.response.start", "websocket.accept", "websocket.http.response.start")


class ASGIMiddleware:
    """Charges each HTTP request and WebSocket handshake to all of the limits, or none.

    key names whom to charge, by default the client's address; cost prices a request, by default
    at 1; skip exempts one. With fail_open, requests are served uncounted in an outage.

    Under a concurrency policy a request holds a permit until the application returns. If that is
    lost, the application is cancelled.
    """

    def __init__(
        self,
        app: Application,
        client: AsyncClient,
        limits: Sequence[str | Limit],
        *,
        key: Key | None = None,
        cost: Cost | None = None,
        skip: Skip | None = None,
        trusted_proxies: Iterable[str] = (),
        fail_open: bool = False,
    ) -> None:
        if not isinstance(client, AsyncClient):
            raise TypeError(f"ASGIMiddleware needs an AsyncClient, not {type(client).__name__}")
        self.app = app
        self._gate = Gate(client._agent, limits, key, cost, skip, trusted_proxies, fail_open)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] not in ("http", "websocket"):
            return await self.app(scope, receive, send)
        answer, began = await self._gate.admit(self._request(scope)), False
        if answer.status:
            if scope["type"] == "websocket":
                await receive()  # The handshake is answered after its websocket.connect.
            return await _refuse(scope, send, answer)

        async def send_with_fields(event: Event) -> None:
            nonlocal began
            began = True
            if event["type"] in _OPENINGS:
                own = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in event.get("headers", ())]
                event = {**event, "headers": _encode(merge(_lower(answer.fields), event.get("status", 101), own))}
            await send(event)

        if answer.hold is None:
            return await self.app(scope, receive, send_with_fields)
        try:
            async with stopped_by_loss(answer.hold, only_if_blocked=self._gate.fail_open):
                await self.app(scope, receive, send_with_fields)
        except PermitLost:
            # Raising makes the server break off a response, so that it does not look complete.
            if began or not answer.hold.lost:
                raise
            await _refuse(scope, send, loss(answer.hold))
        finally:
            await answer.hold.release()

    def _request(self, scope: Scope) -> Request:
        def values(name: str) -> list[str]:
            wanted = name.lower().encode()
            return [text(value) for key, value in scope["headers"] if key.lower() == wanted]

        peer = scope["client"][0] if scope.get("client") else ""
        address = self._gate.proxies.client_key(peer, ",".join(values("x-forwarded-for")))
        return Request(scope.get("method", "GET"), scope["path"], address, lambda name: [*values(name), ""][0], scope)


def _lower(fields: Fields) -> Fields:
    return [(name.lower(), value) for name, value in fields]


def _encode(fields: Fields) -> list[tuple[bytes, bytes]]:
    return [(name.encode("latin-1"), value.encode("latin-1")) for name, value in fields]


async def _refuse(scope: Scope, send: Send, answer: Answer) -> None:
    kind = "http.response" if scope["type"] == "http" else "websocket.http.response"
    if scope["type"] == "websocket" and kind not in (scope.get("extensions") or ()):
        return await send({"type": "websocket.close"})  # The server answers 403.
    fields, body = answer.plain_text()
    await send({"type": f"{kind}.start", "status": answer.status, "headers": _encode(_lower(fields))})
    await send({"type": f"{kind}.body", "body": body})
