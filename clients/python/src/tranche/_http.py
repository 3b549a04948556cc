"""POST over kept-alive HTTP/1.1 connections.

The standard library has no HTTP client for asyncio, so this one serves both runtimes, on
non-blocking sockets. It never sends a request twice.
"""

import os
import socket
import ssl
import time
from collections import deque
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import quote, urlsplit

from ._model import Invalid
from ._runtime import Runtime, SocketAddress

T = TypeVar("T")

MAX_REPLY_BYTES = 4 << 20
MAX_IDLE_CONNECTIONS = 64
# An agent closes a connection after two idle minutes, and many load balancers after one.
MAX_IDLE_SECONDS = 50


class Connection:
    """One socket, used by one call at a time. Its methods raise OSError, or ValueError for a garbled reply."""

    def __init__(self, runtime: Runtime, sock: socket.socket, deadline: float) -> None:
        sock.setblocking(False)
        self.sock, self.deadline = sock, deadline
        self._runtime, self._pid, self._idle_since = runtime, os.getpid(), 0.0
        self._unread, self._received = bytearray(), 0

    async def connect(self, address: SocketAddress) -> None:
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            self.sock.connect(address)
        except BlockingIOError:
            await self._wait(writing=True)
            self._time_left()  # The wait also ends when the time is up.
            if code := self.sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(code, os.strerror(code)) from None

    async def secure(self, tls: ssl.SSLContext, host: str) -> None:
        self.sock = secured = tls.wrap_socket(self.sock, server_hostname=host, do_handshake_on_connect=False)
        await self._retry(secured.do_handshake, writing=False)

    def reusable(self) -> bool:
        """False after a fork, and if the server has closed its end, as when an agent restarts."""
        if self._pid != os.getpid() or time.monotonic() - self._idle_since > MAX_IDLE_SECONDS:
            return False
        try:
            self.sock.recv(1)
        except OSError as error:
            return isinstance(error, BlockingIOError | ssl.SSLWantReadError)
        return False

    async def exchange(self, request: bytes) -> tuple[int, bytes, bool]:
        """Returns the status, the body, and whether the connection can be used again."""
        unsent, self._received = memoryview(request), 0

        def send() -> int:
            return self.sock.send(unsent)

        while unsent:
            unsent = unsent[await self._retry(send, writing=True) :]
        version, status, *_ = (await self._line()).split()
        fields = await self._fields()
        keep = version == b"HTTP/1.1" and b"close" not in fields.get(b"connection", b"")
        body = bytearray()
        if fields.get(b"transfer-encoding") == b"chunked":
            while size := int((await self._line()).partition(b";")[0], 16):
                body += await self._take(size)
                await self._line()
            await self._fields()
        elif b"content-length" in fields:
            body = await self._take(int(fields[b"content-length"]))
        else:
            while await self._receive():
                pass
            body, keep = self._unread, False
        self._idle_since = time.monotonic()
        return int(status), bytes(body), keep and not self._unread

    async def _fields(self) -> dict[bytes, bytes]:
        fields = {}
        while line := await self._line():
            name, _, value = line.lower().partition(b":")
            fields[name] = value.strip()
        return fields

    async def _line(self) -> bytes:
        while (end := self._unread.find(b"\n")) < 0:
            await self._need_more()
        return bytes((await self._take(end + 1)).strip())

    async def _take(self, size: int) -> bytearray:
        while len(self._unread) < size:
            await self._need_more()
        taken = self._unread[:size]
        del self._unread[:size]
        return taken

    async def _need_more(self) -> None:
        if not await self._receive():
            raise ConnectionResetError("the connection closed before the reply was complete")

    async def _receive(self) -> bool:
        data = await self._retry(lambda: self.sock.recv(1 << 16), writing=False)
        self._unread += data
        self._received += len(data)
        if self._received > MAX_REPLY_BYTES:
            raise ValueError(f"the reply is longer than {MAX_REPLY_BYTES} bytes")
        return bool(data)

    async def _retry(self, step: Callable[[], T], *, writing: bool) -> T:
        while True:
            try:
                return step()
            except BlockingIOError:
                wants_to_write = writing
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as want:
                wants_to_write = isinstance(want, ssl.SSLWantWriteError)
            await self._wait(writing=wants_to_write)

    async def _wait(self, *, writing: bool) -> None:
        await self._runtime.ready(self.sock, writing=writing, seconds=self._time_left())

    def _time_left(self) -> float:
        if (left := self.deadline - time.monotonic()) <= 0:
            raise TimeoutError("no answer in time")
        return left


class Pool:
    """The connections to one server. It has no lock, so a fork cannot leave one held."""

    def __init__(self, runtime: Runtime, url: str, tls: ssl.SSLContext | None) -> None:
        try:
            parts = urlsplit(str(url))
            self._port = parts.port or (443 if parts.scheme == "https" else 80)
            self._authority = parts.netloc.encode("idna").decode()
        except ValueError as error:
            raise Invalid(f"the agent's URL is malformed: {error}") from None
        if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc or parts.query:
            raise Invalid("the agent's URL must be like http://127.0.0.1:7411, with no user or query")
        if tls and parts.scheme != "https":
            raise Invalid("tls is set, so the agent's URL must begin with https://")
        self._tls = tls or (ssl.create_default_context() if parts.scheme == "https" else None)
        self._runtime, self._host, self._prefix = runtime, parts.hostname, quote(parts.path.rstrip("/"), safe="/%")
        self._idle: deque[Connection] = deque()
        self.closed = False

    async def post(self, path: str, body: bytes, token: str, seconds: float) -> tuple[int, bytes]:
        head = f"POST {self._prefix}{path} HTTP/1.1\r\nHost: {self._authority}\r\nContent-Type: application/json\r\n"
        head += f"Authorization: Bearer {token}\r\n" if token else ""
        # Told when the caller gives up, the agent spends nothing on a call that is still waiting then.
        head += f"Connect-Timeout-Ms: {max(int(seconds * 1000), 1)}\r\nContent-Length: {len(body)}\r\n\r\n"
        deadline = time.monotonic() + seconds
        connection, keep = self._reuse() or await self._connect(deadline), False
        try:
            connection.deadline = deadline
            status, reply, keep = await connection.exchange(head.encode() + body)
            return status, reply
        finally:
            if keep and len(self._idle) < MAX_IDLE_CONNECTIONS:
                self._idle.append(connection)
            else:
                connection.sock.close()
            if self.closed:
                self.close()

    def close(self) -> None:
        self.closed = True
        while connection := self._reuse():
            connection.sock.close()

    def _reuse(self) -> Connection | None:
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                return None
            if connection.reusable():
                return connection
            connection.sock.close()

    async def _connect(self, deadline: float) -> Connection:
        failure = OSError(f"{self._host} has no address")
        addresses = await self._runtime.resolve(self._host, self._port, deadline - time.monotonic())
        for family, kind, protocol, _, address in addresses:
            try:
                return await self._open(socket.socket(family, kind, protocol), address, deadline)
            except (ssl.SSLError, TimeoutError):
                raise
            except OSError as error:
                failure = error
        raise failure

    async def _open(self, sock: socket.socket, address: SocketAddress, deadline: float) -> Connection:
        connection = Connection(self._runtime, sock, deadline)
        try:
            await connection.connect(address)
            if self._tls:
                await connection.secure(self._tls, self._host)
        except BaseException:
            connection.sock.close()
            raise
        return connection
