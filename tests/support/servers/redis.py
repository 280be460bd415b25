import subprocess
import uuid
from contextlib import ExitStack

import redis

from tests.support.servers.base import Server, free_port, program
from tests.support.servers.sql import PASSWORD
from tests.support.waiting import until


def new_store(url, **options):
    """Tests share a Redis server, each in a namespace of its own."""
    return {"ckpt_store_url": url, "ckpt_store_options": options, "ckpt_namespace": uuid.uuid4().hex}


class Redis(Server):
    """With no persistence, as a broker often is."""

    password = None

    def __init__(self, *options):
        super().__init__()
        self.options = options

    def command(self):
        basics = ["--bind", "127.0.0.1", "--port", self.port, "--save", ""]
        return [program("redis-server", "redis-server"), *basics, *self.options]

    def url(self, database=0):
        return f"redis://{f':{self.password}@' if self.password else ''}127.0.0.1:{self.port}/{database}"

    def client(self, database=0):
        return redis.Redis.from_url(self.url(database))

    def ask(self, *command):
        with self.client() as client:
            return client.execute_command(*command)

    def answers(self):
        try:
            return self.ask("PING")
        except redis.RedisError:
            return False

    def wipe(self):
        self.ask("FLUSHALL")

    def waiting(self, queue="celery"):
        return self.ask("LLEN", queue)

    def conf(self):
        return {"broker_url": self.url(), "result_backend": self.url(1)}

    def new_store(self):
        return new_store(self.url())


class DurableRedis(Redis):
    password = PASSWORD

    def __init__(self, *options):
        durable = ("--appendonly", "yes", "--appendfsync", "always")
        super().__init__(*durable, "--requirepass", PASSWORD, "--masterauth", PASSWORD, *options)


class TlsRedis(DurableRedis):
    def command(self):
        self.certificate, key = self.folder / "certificate", self.folder / "key"
        request = [program("openssl", "openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2"]
        subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
        subprocess.run([*request, *subject, "-keyout", key, "-out", self.certificate], check=True, capture_output=True)
        self.tls = ["--tls-cert-file", self.certificate, "--tls-key-file", key, "--tls-auth-clients", "no"]
        return [*super().command(), "--port", 0, "--tls-port", self.port, *self.tls]

    def url(self, database=0):
        return f"rediss://:{PASSWORD}@127.0.0.1:{self.port}/{database}?ssl_ca_certs={self.certificate}"

    def new_store(self):
        return new_store(self.url() + "&ssl_cert_reqs=CERT_REQUIRED")


class Sentinel(Redis):
    def __init__(self, master):
        super().__init__()
        self.master = master

    def command(self):
        lines = [f"monitor runs 127.0.0.1 {self.master.port} 1", f"auth-pass runs {PASSWORD}"]
        lines += ["down-after-milliseconds runs 2000", "failover-timeout runs 5000"]
        (self.folder / "conf").write_text("".join(f"sentinel {line}\n" for line in lines))
        return [program("redis-sentinel", "redis-sentinel"), "./conf", "--bind", "127.0.0.1", "--port", self.port]


class TlsSentinel(Sentinel):
    def command(self):
        trust = ["--tls-replication", "yes", "--tls-ca-cert-file", self.master.certificate]
        return [*super().command(), "--port", 0, "--tls-port", self.port, *self.master.tls, *trust]

    def url(self, database=0):
        return f"rediss://127.0.0.1:{self.port}?ssl_ca_certs={self.master.certificate}"


class Several(ExitStack):
    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self


class Replicated(Several):
    def start(self):
        self.master = self.enter_context(DurableRedis("--repl-diskless-sync-delay", "0"))
        self.replica = self.enter_context(DurableRedis("--replicaof", "127.0.0.1", self.master.port))
        until(lambda: self.replica.ask("INFO").get("master_link_status") == "up")
        self.sentinel = self.enter_context(Sentinel(self.master))
        self._dead_port = free_port()

    def new_store(self):
        url = f"sentinel://:{PASSWORD}@127.0.0.1:{self._dead_port}/0;sentinel://127.0.0.1:{self.sentinel.port}"
        return new_store(url, master_name="runs")


class Cluster(Several):
    def start(self):
        buses = [free_port() for _ in range(3)]
        self.nodes = [self.enter_context(DurableRedis("--cluster-enabled", "yes", "--cluster-port", b)) for b in buses]
        for number, node in enumerate(self.nodes):
            node.ask("CLUSTER", "ADDSLOTSRANGE", number * 5462, min(number * 5462 + 5461, 16383))
            node.ask("CLUSTER", "MEET", "127.0.0.1", self.nodes[0].port, buses[0])
        until(lambda: all("cluster_state:ok" in str(node.ask("CLUSTER", "INFO")) for node in self.nodes))

    def new_store(self):
        return new_store(f"redis+cluster://:{PASSWORD}@127.0.0.1:{self.nodes[0].port}")
