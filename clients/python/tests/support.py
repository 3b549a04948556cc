"""What the tests share. `go test ./test/python` starts the agents, and names them in the environment."""

import contextlib
import os
import socket
import threading
import time
import uuid
from urllib.parse import urlsplit

AGENT = os.environ["AGENT"]
PATIENCE = 30


def new_key():
    return uuid.uuid4().hex


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise AssertionError(f"not within {PATIENCE} s")
        time.sleep(0.02)


class Relay:
    """Stands between a client and the agent, and notes the calls that pass."""

    def __init__(self, test):
        self.calls, self.connections = [], 0
        self.down = False
        """Hang up on each request."""
        self.lose_replies = False
        """Pass each request on, and hang up on its reply."""
        self.replies = threading.Event()
        """Replies wait while this is clear."""
        self.replies.set()
        self._listener, self._sockets = socket.create_server(("127.0.0.1", 0)), []
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()
        test.addCleanup(self._close)

    def hang_up(self):
        for sock in self._sockets:
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def _close(self):
        self._sockets.append(self._listener)
        self.hang_up()
        self.replies.set()
        for sock in self._sockets:
            sock.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far = socket.create_connection(("127.0.0.1", urlsplit(AGENT).port))
                self._sockets += [near, far]
                self.connections += 1
                threading.Thread(target=self._pump, args=(near, far, self._pass_request), daemon=True).start()
                threading.Thread(target=self._pump, args=(far, near, self._pass_reply), daemon=True).start()

    def _pass_request(self, data):
        down = self.down
        if data.startswith(b"POST "):
            self.calls.append(data.split()[1].rpartition(b"/")[2].decode())
        return not down

    def _pass_reply(self, _):
        self.replies.wait()
        return not self.lose_replies

    @staticmethod
    def _pump(source, sink, passes):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and passes(data):
                sink.sendall(data)
        for sock in (source, sink):
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
