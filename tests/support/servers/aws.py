"""moto, in the place of S3 and SQS."""

import os
import sys
import uuid

from tests.support.servers.base import Server


class Aws(Server):
    def command(self):
        return [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", self.port]

    def point_clients_here(self, monkeypatch):
        """For this process, and those that it starts."""
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            monkeypatch.delenv(name)
        settings = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, value)

    def s3(self):
        import boto3  # which is slow, and few tests need

        return boto3.Session().client("s3")

    def conf(self):
        """As a broker."""
        options = {"is_secure": False, "region": "us-east-1", "wait_time_seconds": 1, "polling_interval": 0.1}
        return {
            "broker_url": f"sqs://test:test@127.0.0.1:{self.port}",
            "broker_transport_options": options,
            "task_default_queue": uuid.uuid4().hex,
            "worker_enable_remote_control": False,
        }
