"""A TCP proxy on loopback, between a test's workers and its store, that counts traffic, or loses or holds it on cue."""

import re
import socket
import threading
from contextlib import suppress


class Proxy:
    def __init__(self, store_url):
        target = re.search(r"127\.0\.0\.1:(\d+)", store_url)
        self._target = ("127.0.0.1", int(target[1]))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = store_url.replace(target[0], f"127.0.0.1:{self._listener.getsockname()[1]}")
        self.struck = threading.Event()
        self._released = threading.Event()
        self._sockets = []
        self.round_trips = []  # the start of each request that did not follow another on its connection
        self._awaiting_reply = set()
        self._cue, self._action, self._midway = None, None, False
        threading.Thread(target=self._accept, daemon=True).start()

    def lose_reply_after(self, *markers):
        """Once a connection has sent these in turn, the server acts on the last and the client never hears."""
        self._cue, self._action = markers, None

    def hold_at(self, *markers, then, midway=False):
        """Once a connection has sent these in turn, call `then` and pass on no more of it until released.

        With `midway`, the server gets half of the piece that has the last.
        """
        self._cue, self._action, self._midway = markers, then, midway

    @staticmethod
    def commit_cue(store):
        """What a client sends, in turn, to commit a link."""
        return (b"committed", b"COMMIT") if store in ("mariadb", "mysql") else (b"committed",)

    def move_to(self, port):
        """As a DNS name does: new connections go there, and open ones stay."""
        self._target = ("127.0.0.1", port)

    def release(self):
        self._released.set()

    def cut_all(self):
        while self._sockets:
            _cut(self._sockets.pop())

    def close(self):
        self.release()
        _cut(self._listener)
        self.cut_all()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server, deaf = socket.create_connection(self._target), threading.Event()
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._sockets.append(end)
                for pump in (self._requests, self._replies):
                    threading.Thread(target=pump, args=(client, server, deaf), daemon=True).start()

    def _requests(self, client, server, deaf):
        seen = 0
        with suppress(OSError):
            while data := client.recv(65536):
                if client not in self._awaiting_reply:
                    self._awaiting_reply.add(client)
                    self.round_trips.append(data[:200])
                cue = () if self.struck.is_set() else self._cue or ()
                while seen < len(cue) and (cue[seen] in data or cue[seen].hex().encode() in data.lower()):
                    seen += 1
                if cue and seen == len(cue):
                    passed = len(data) // 2 if self._midway else 0
                    server.sendall(data[:passed])
                    data = data[passed:]
                    self._strike(deaf)
                server.sendall(data)
        _cut(server)

    def _strike(self, deaf):
        (self._action or deaf.set)()
        self.struck.set()
        if self._action:
            self._released.wait()

    def _replies(self, client, server, deaf):
        with suppress(OSError):
            while (data := server.recv(65536)) and not deaf.is_set():
                self._awaiting_reply.discard(client)
                client.sendall(data)
        _cut(client)


def _cut(end):
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
    end.close()
