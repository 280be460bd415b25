"""Provides the commands `serve` and `metrics`."""

import ipaddress
import os

import click
from celery import Celery

from celery_ckpt.cli.common import app_name, command, import_symbol, print_json
from celery_ckpt.errors import InvalidSetting
from celery_ckpt.ops.metrics import MetricsCollector, exposition

PASSWORD = "CKPT_DASHBOARD_PASSWORD"


@command("serve")
@click.option("--host", default="127.0.0.1", show_default=True, help="Any but loopback needs --user or --authorize.")
@click.option("--port", type=click.IntRange(0, 65_535), default=5556, show_default=True)
@click.option("--actions", is_flag=True, help="Allow actions. Needs --user or --authorize.")
@click.option("--user", help=f"Ask for this name, and the password in ${PASSWORD}.")
@click.option("--authorize", metavar="MODULE:FUNCTION", help="Takes the request. Returns a user's name, or None.")
@click.option("--redact", metavar="MODULE:FUNCTION", help="Takes a run's text. Returns what to show.")
@click.option("--allow-host", "hosts", multiple=True, help="A name by which browsers reach it.")
@click.option("--url-prefix", default="", metavar="PATH", help="The path under which a proxy offers it, such as /ckpt.")
def serve(
    app: Celery,
    host: str,
    port: int,
    actions: bool,
    user: str | None,
    authorize: str | None,
    redact: str | None,
    hosts: tuple[str, ...],
    url_prefix: str,
    as_json: bool,
) -> None:
    """Serve the dashboard, and Prometheus figures at /metrics."""
    try:
        import waitress

        from celery_ckpt.dashboard.access import LOOPBACK, Access
        from celery_ckpt.dashboard.application import application
    except ImportError:
        raise InvalidSetting("The dashboard needs celery_ckpt's `web` extra: pip install 'celery-ckpt[web]'") from None
    if not (user or authorize) and (actions or hosts or not _is_loopback(host)):
        raise InvalidSetting("Actions, or an address other than loopback, need --user or --authorize.")
    if user and not os.environ.get(PASSWORD):
        raise InvalidSetting(f"--user needs a password. Put it in the environment variable {PASSWORD}.")
    access = Access(
        credentials={user: os.environ[PASSWORD]} if user else None,
        authorize=import_symbol(authorize) if authorize else None,
        hosts=(*LOOPBACK, host, *hosts),
        actions=actions,
    )
    site = application(app, access, import_symbol(redact) if redact else None, app_name())
    prefix = f"/{url_prefix.strip('/')}".rstrip("/")
    try:
        address = "127.0.0.1" if host == "localhost" else host
        server = waitress.create_server(site, host=address, port=port, url_prefix=prefix)
    except (OSError, ValueError) as error:
        raise InvalidSetting(f"Cannot listen on {host} port {port}: {error}. Try another --port.") from None
    url = f"http://{f'[{host}]' if ':' in host else host}:{getattr(server, 'effective_port', port)}{prefix}/"
    if as_json:
        print_json({"url": url})
    else:
        click.echo(f"The dashboard is at {url}{'' if actions else ' (read-only)'}")
    server.run()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@command("metrics")
def metrics(app: Celery, as_json: bool) -> None:
    """Print the Prometheus figures once."""
    text = exposition(app)
    if as_json:
        samples = (sample for family in MetricsCollector(app).collect() for sample in family.samples)
        print_json([{"name": sample.name, "labels": sample.labels, "value": sample.value} for sample in samples])
    else:
        click.echo(text, nl=False)
