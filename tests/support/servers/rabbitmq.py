import os
import uuid

import kombu

from tests.support.process import LocalProcess
from tests.support.servers.base import Server, free_port, program

CONSUMER_TIMEOUT = 8


class RabbitMq(Server):
    def __init__(self):
        super().__init__()
        self._epmd, self._epmd_port, self._node_port = None, free_port(), free_port()

    def command(self):
        server = program("rabbitmq-server", "rabbitmq-server", ["/usr/lib/rabbitmq/bin"])
        # Left to itself, Erlang starts a port mapper on every interface, which outlives it.
        mapper = [program("epmd", "rabbitmq-server"), "-address", "127.0.0.1", "-port", self._epmd_port]
        self._epmd = self._epmd or LocalProcess("epmd", mapper, self.folder / "epmd.log").start()
        (self.folder / "plugins").write_text("[].")
        (self.folder / "env").touch()
        (self.folder / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = 127.0.0.1:{self.port}\nconsumer_timeout = {CONSUMER_TIMEOUT * 1000}\n"
        )
        return [server]

    def popen_options(self):
        erlang = "+S 1:1 +sbwt none -start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"
        environment = {
            "HOME": self.folder,
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": self._epmd_port,
            "RABBITMQ_NODENAME": f"test{self.port}@localhost",
            "RABBITMQ_DIST_PORT": self._node_port,
            "RABBITMQ_CONF_ENV_FILE": self.folder / "env",
            "RABBITMQ_CONFIG_FILE": self.folder / "rabbitmq.conf",
            "RABBITMQ_ENABLED_PLUGINS_FILE": self.folder / "plugins",
            "RABBITMQ_MNESIA_BASE": self.folder / "data",
            "RABBITMQ_LOG_BASE": self.folder / "logs",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": f"{erlang} -rabbit channel_tick_interval 500",
        }
        return {"env": os.environ | {name: str(value) for name, value in environment.items()}}

    def url(self):
        return f"amqp://guest:guest@127.0.0.1:{self.port}//"

    def answers(self):
        try:
            with kombu.Connection(self.url()) as connection:
                return connection.ensure_connection(max_retries=0)
        except Exception:
            return False

    def conf(self, queue_type="classic"):
        """Tests share the server, each with a queue of its own."""
        return {
            "broker_url": self.url(),
            "task_default_queue": uuid.uuid4().hex,
            "task_default_queue_type": queue_type,
            "broker_transport_options": {"confirm_publish": queue_type == "quorum"},
        }

    def close(self):
        self.stop()
        if self._epmd:
            self._epmd.teardown()
        super().close()
