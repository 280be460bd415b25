"""A bank on loopback. Its list of payments is the destination at which the tests count."""

import json
import threading
import urllib.request
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Bank(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, *, honours_keys):
        super().__init__(("127.0.0.1", 0), _Teller)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.honours_keys = honours_keys
        self.payments = []
        self.lookups = []
        self.open = threading.Event()  # while it is clear, payments wait and then land
        self.open.set()
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def paid(self):
        return Counter(payment["invoice"] for payment in self.payments)

    def receipt(self, key):
        return next((payment for payment in self.payments if payment["key"] == key), None)

    def handle_error(self, request, client_address):
        """Clients get killed."""

    def close(self):
        self.open.set()
        self.shutdown()
        self.server_close()


class _Teller(BaseHTTPRequestHandler):
    def do_POST(self):
        bank, payment = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        bank.open.wait()
        with bank.lock:
            if not (bank.honours_keys and bank.receipt(payment["key"])):
                bank.payments.append(payment)
        self._answer(payment)

    def do_GET(self):
        receipt = self.server.receipt(self.path[1:])
        self.server.lookups.append(receipt)
        self._answer(receipt)

    def _answer(self, value):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *_):
        pass


_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def ask(url, payment=None, timeout=30):
    with _direct.open(url, payment and json.dumps(payment).encode(), timeout) as response:
        return json.load(response)
