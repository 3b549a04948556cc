"""All that differs between blocking code and asyncio.

The rest of the package is written once, as coroutines that wait only through a Runtime. The
blocking one, `Threads`, never suspends them, so `block` runs one to its end with no event loop.
"""

import asyncio
import contextlib
import selectors
import socket
import threading
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Protocol, TypeVar, cast

T = TypeVar("T")
Work = Coroutine[Any, Any, T]
SocketAddress = tuple[str | int | bytes, ...]
Address = tuple[socket.AddressFamily, socket.SocketKind, int, str, SocketAddress]


class Flag(Protocol):
    """Wakes a waiter early."""

    def set(self) -> None: ...

    async def wait(self, seconds: float) -> None: ...


class Runtime(Protocol):
    """The ways to wait, and to work in the background."""

    async def resolve(self, host: str, port: int, seconds: float) -> Sequence[Address]: ...

    async def ready(self, sock: socket.socket, *, writing: bool, seconds: float) -> None:
        """Waits until the socket can be used, or the time is up."""

    def flag(self) -> Flag: ...

    def spawn(self, work: Work[None]) -> None: ...

    async def finish(self, work: Work[T], undo: Callable[[T], Work[None]] | None = None) -> T:
        """Runs work to its end even if the caller is cancelled. Its result then goes to undo."""


def block(work: Work[T]) -> T:
    """Runs a coroutine that waits through Threads."""
    try:
        work.send(None)
    except StopIteration as end:
        return cast(T, end.value)
    raise AssertionError("a blocking call was suspended")


class _ThreadFlag:
    def __init__(self) -> None:
        self._event = threading.Event()

    def set(self) -> None:
        self._event.set()

    async def wait(self, seconds: float) -> None:
        self._event.wait(seconds)


class Threads:
    """The Runtime of blocking code."""

    async def resolve(self, host: str, port: int, seconds: float) -> Sequence[Address]:
        # The system's resolver cannot be interrupted, and has timeouts of its own.
        return socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)

    async def ready(self, sock: socket.socket, *, writing: bool, seconds: float) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(sock, selectors.EVENT_WRITE if writing else selectors.EVENT_READ)
            selector.select(seconds)

    def flag(self) -> Flag:
        return _ThreadFlag()

    def spawn(self, work: Work[None]) -> None:
        threading.Thread(target=block, args=(work,), name="tranche", daemon=True).start()

    async def finish(self, work: Work[T], undo: Callable[[T], Work[None]] | None = None) -> T:
        return await work


class _TaskFlag:
    def __init__(self) -> None:
        self._event = asyncio.Event()

    def set(self) -> None:
        self._event.set()

    async def wait(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._event.wait()


class Tasks:
    """The Runtime of asyncio. It belongs to no one event loop."""

    def __init__(self) -> None:
        # A loop keeps only weak references to its tasks. The value says whether drain waits for one.
        self._running: dict[asyncio.Task[object], bool] = {}

    async def resolve(self, host: str, port: int, seconds: float) -> Sequence[Address]:
        with contextlib.suppress(socket.gaierror):
            return socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
        async with asyncio.timeout(seconds):
            return await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)

    async def ready(self, sock: socket.socket, *, writing: bool, seconds: float) -> None:
        loop, flag, descriptor = asyncio.get_running_loop(), self.flag(), sock.fileno()
        (loop.add_writer if writing else loop.add_reader)(descriptor, flag.set)
        try:
            await flag.wait(seconds)
        finally:
            (loop.remove_writer if writing else loop.remove_reader)(descriptor)

    def flag(self) -> Flag:
        return _TaskFlag()

    def spawn(self, work: Work[None]) -> None:
        self._start(work, drained=False)

    async def finish(self, work: Work[T], undo: Callable[[T], Work[None]] | None = None) -> T:
        task = self._start(work, drained=True)

        async def abandon() -> None:
            with contextlib.suppress(Exception):  # The caller has gone, so nobody can be told.
                result = await task
                if undo:
                    await undo(result)

        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            self._start(abandon(), drained=True)
            raise

    async def drain(self) -> None:
        """Waits for what finish began on this loop."""
        loop = asyncio.get_running_loop()
        while left := [task for task, drained in self._running.copy().items() if drained and task.get_loop() is loop]:
            await asyncio.wait(left)

    def _start(self, work: Work[T], *, drained: bool) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running[task] = drained
        task.add_done_callback(self._running.pop)
        return task
