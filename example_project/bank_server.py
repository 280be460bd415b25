"""A stand-in bank: `python -m example_project.bank_server [HOST]`.

It ignores a transfer whose key it has seen, and takes any other, so its count of duplicates is a real one.
"""

import json
import sys
import threading
import time
from bisect import bisect_left
from collections import Counter
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from example_project.bank import TOKEN_LIFE


class Bank(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, host: str = "127.0.0.1", port: int = 0) -> None:
        super().__init__((host, port), _Teller)
        self.url = f"http://{host}:{self.server_port}"
        self.payments: dict[str, tuple[str, str]] = {}
        # For each of these (night, invoice), it takes the payment and then hangs: the worst moment for a caller to die.
        self.stalls: set[tuple[str, str]] = set()
        self.payouts: dict[str, tuple[str, Decimal]] = {}
        self.closed: set[str] = set()
        self.calls: list[float] = []  # when each payout was asked for

    def start(self) -> "Bank":
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def login(self) -> str:
        return str(time.time() + TOKEN_LIFE)

    def transfer(self, token: str, key: str, night: str, invoice: str, amount: str) -> str:
        if float(token) < time.time():
            raise PermissionError
        self.payments.setdefault(key, (night, invoice))
        if (night, invoice) in self.stalls:
            self.stalls.remove((night, invoice))
            time.sleep(60)
        return f"paid {amount}"

    def pay_out(self, key: str, merchant: str, amount: str) -> str:
        self.calls.append(time.monotonic())
        if merchant in self.closed:
            raise LookupError
        self.payouts.setdefault(key, (merchant, Decimal(amount)))
        return f"paid {amount}"

    def busiest_second(self) -> int:
        calls = sorted(self.calls)
        return max((bisect_left(calls, at + 1) - position for position, at in enumerate(calls)), default=0)

    def duplicates(self, night: str | None = None) -> int:
        paid = Counter(payment for payment in list(self.payments.values()) if night in (None, payment[0]))
        return paid.total() - len(paid)

    def handle_error(self, *_: Any) -> None:
        """Its callers get killed."""


class _Teller(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        fields = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path not in ("/login", "/transfer", "/pay_out", "/duplicates"):
            return self.send_error(404)
        try:
            answer = getattr(self.server, self.path[1:])(**fields)
        except PermissionError:
            return self.send_error(401)
        except LookupError:
            return self.send_error(410)
        body = json.dumps(answer).encode()
        self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        return None

    def log_message(self, *_: Any) -> None:
        pass


if __name__ == "__main__":
    Bank(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1", 8642).serve_forever()
