import os
import subprocess
import uuid
from pathlib import Path

import kombu

from tests.support.process import LocalProcess
from tests.support.servers.base import Server, free_port, missing

CONSUMER_TIMEOUT = 8
MAX_MESSAGE = 1024 * 1024  # as on SQS. Its own is 16 times that
# Debian's is too old to have a delivery limit by default.
_PROGRAMS = Path(__file__).parents[3] / ".tools/rabbitmq/bin"


class RabbitMq(Server):
    def __init__(self):
        super().__init__()
        self._epmd, self._epmd_port, self._node_port = None, free_port(), free_port()

    def command(self):
        if not (server := _PROGRAMS / "rabbitmq-server").exists():
            missing("RabbitMQ is not installed: micromamba create -y -p .tools/rabbitmq -c conda-forge rabbitmq-server")
        # Left to itself, Erlang starts a port mapper on every interface, which outlives it.
        mapper = [_PROGRAMS / "epmd", "-address", "127.0.0.1", "-port", self._epmd_port]
        self._epmd = self._epmd or LocalProcess("epmd", mapper, self.folder / "epmd.log").start()
        (self.folder / "plugins").write_text("[].")
        (self.folder / "env").touch()
        (self.folder / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = 127.0.0.1:{self.port}\nconsumer_timeout = {CONSUMER_TIMEOUT * 1000}\n"
            f"max_message_size = {MAX_MESSAGE}\n"
        )
        return [server]

    def popen_options(self):
        erlang = "+S 1:1 +sbwt none -start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"
        environment = {
            "HOME": self.folder,
            "PATH": f"{_PROGRAMS}{os.pathsep}{os.environ['PATH']}",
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

    def control(self, *command):
        erlang = "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"
        environment = self.popen_options()["env"] | {"RABBITMQ_CTL_ERL_ARGS": erlang}
        subprocess.run([_PROGRAMS / "rabbitmqctl", *command], env=environment, check=True, capture_output=True)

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
