"""Limits in front of a WSGI application."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from http import HTTPStatus
from types import TracebackType
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from ._answer import Fields, merge
from ._blocking import Client
from ._gate import Cost, Gate, Key, Limit, Request, Skip, text
from ._permit import Hold
from ._runtime import block

ExcInfo = tuple[type[BaseException], BaseException, TracebackType] | tuple[None, None, None]


class WSGIMiddleware:
    """Charges each request to all of the limits, or none. Its settings are those of ASGIMiddleware.

    Under a concurrency policy a request holds a permit until its response is closed. If that is
    lost, a streamed response is broken off after its current chunk, as blocking code cannot be interrupted.
    """

    def __init__(
        self,
        app: WSGIApplication,
        client: Client,
        limits: Sequence[str | Limit],
        *,
        key: Key | None = None,
        cost: Cost | None = None,
        skip: Skip | None = None,
        trusted_proxies: Iterable[str] = (),
        fail_open: bool = False,
    ) -> None:
        if not isinstance(client, Client):
            raise TypeError(f"WSGIMiddleware needs a Client, not {type(client).__name__}")
        self.app = app
        self._gate = Gate(client._agent, limits, key, cost, skip, trusted_proxies, fail_open)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        answer = block(self._gate.admit(self._request(environ)))
        if answer.status:
            fields, body = answer.plain_text()
            start_response(f"{answer.status} {HTTPStatus(answer.status).phrase}", fields)
            return [] if environ["REQUEST_METHOD"] == "HEAD" else [body]

        def start_with_fields(status: str, own: Fields, exc_info: ExcInfo | None = None) -> Callable[[bytes], object]:
            return start_response(status, merge(answer.fields, int(status[:3]), list(own)), exc_info)

        if answer.hold is None:
            return self.app(environ, start_with_fields)
        try:
            return _HeldBody(self.app(environ, start_with_fields), answer.hold, self._gate.fail_open)
        except BaseException:
            block(answer.hold.release())
            raise

    def _request(self, environ: WSGIEnvironment) -> Request:
        def variable(name: str) -> str:
            # WSGI presents bytes as Latin-1.
            return text(environ.get(name, "").encode("latin-1", errors="replace"))

        def header(name: str) -> str:
            name = name.upper().replace("-", "_")
            return variable(name if name in ("CONTENT_TYPE", "CONTENT_LENGTH") else f"HTTP_{name}")

        address = self._gate.proxies.client_key(variable("REMOTE_ADDR"), header("X-Forwarded-For"))
        path = variable("SCRIPT_NAME") + variable("PATH_INFO")
        return Request(environ["REQUEST_METHOD"], path, address, header, environ)


class _HeldBody:
    """A response that releases its permit when closed. A generator would not, if it was never started."""

    def __init__(self, body: Iterable[bytes], hold: Hold, fail_open: bool) -> None:
        self._body, self._hold, self._fail_open = body, hold, fail_open

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._body:
            yield chunk  # Its work is done, so holding it back would save nothing.
            if self._hold.lost and (self._hold.blocked or not self._fail_open):
                raise self._hold.loss()

    def close(self) -> None:
        try:
            if close := getattr(self._body, "close", None):
                close()
        finally:
            block(self._hold.release())
