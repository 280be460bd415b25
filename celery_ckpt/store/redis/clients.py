"""Makes a redis-py client from a URL: plain, TLS, Sentinel or Cluster."""

import copy
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol, cast
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode
from redis.connection import parse_url
from redis.retry import Retry
from typing_extensions import override

from celery_ckpt.errors import InvalidSetting
from celery_ckpt.settings import Settings
from celery_ckpt.store.backend import CONNECTION_LIFETIME

# Keyword arguments for a client, from the URL and from ckpt_store_options.
ClientOptions = dict[str, Any]
# What a script returns: nested lists of bytes, integers and None.
Reply = list[Any]

# Each scheme's kind of server, and whether it uses TLS.
_SCHEMES = {
    "redis": ("plain", False),
    "rediss": ("plain", True),
    "sentinel": ("sentinel", False),
    "redis+sentinel": ("sentinel", False),
    "rediss+sentinel": ("sentinel", True),
    "redis+cluster": ("cluster", False),
    "rediss+cluster": ("cluster", True),
}
# By their text: before Redis 7, an error inside a script loses its code.
_FROM_A_REPLICA = ("against a read only", "Link with MASTER is down")
# redis-py 8 refuses a 101st connection, where each calling thread needs one.
_UNCAPPED: ClientOptions = {"max_connections": 2**31}
_FORMS = (
    "Write it as redis://:password@host:6379/0, rediss://..., sentinel://host:26379/0;sentinel://other:26379 "
    "or redis+cluster://host:6379, with the password percent-encoded."
)


class Client(Protocol):
    """The commands that the store sends. A plain, a Sentinel and a Cluster client all have them, and give bytes."""

    eval: Callable[..., Reply]
    evalsha: Callable[..., Reply]
    hgetall: Callable[[str], dict[bytes, bytes]]
    hvals: Callable[[str], list[bytes]]
    hscan_iter: Callable[[str, str, int], Iterator[tuple[bytes, bytes]]]
    zcard: Callable[[str], int]
    zscore: Callable[[str, str], float | None]
    zcount: Callable[[str, str, float], int]
    zrange: Callable[..., list[tuple[bytes, float]]]
    zrangebyscore: Callable[[str, str, str, int, int], list[bytes]]
    zrevrangebyscore: Callable[[str, str, str, int, int], list[bytes]]
    zrangebylex: Callable[[str, str, str, int, int], list[bytes]]
    zrevrangebylex: Callable[[str, str, str, int, int], list[bytes]]
    publish: Callable[[str, str], int]
    pubsub: Callable[[], redis.client.PubSub]
    config_get: Callable[[str], dict[str, str]]
    info: Callable[[], dict[str, object]]
    close: Callable[[], None]


class _FollowingPrimary(redis.Redis):
    """A plain client whose address may come to name another server. Sentinel and Cluster clients are told of that."""

    _connected_at = 0.0

    @override
    def execute_command(self, *args: Any, **options: Any) -> Any:
        if time.monotonic() - self._connected_at > CONNECTION_LIFETIME:
            self._reconnect()
        send: Callable[..., Any] = super().execute_command
        try:
            return send(*args, **options)
        except redis.ResponseError as error:
            if not any(words in str(error) for words in _FROM_A_REPLICA):
                raise
        self._reconnect()
        return send(*args, **options)  # a replica has written nothing

    def _reconnect(self) -> None:
        self._connected_at = time.monotonic()
        self.connection_pool.disconnect(inuse_connections=False)


class _Sentinels(redis.Sentinel):
    """Sentinels that several threads can ask at once.

    redis-py reorders its list in place as it asks. Another thread then passes over a sentinel, or drops one for good.
    """

    @override
    def discover_master(self, service_name: str) -> object:
        own = copy.copy(self)
        own.sentinels = list(self.sentinels)
        address = redis.Sentinel.discover_master(own, service_name)
        self.sentinels = own.sentinels
        return address


def connector(settings: Settings) -> tuple[str, Callable[[], Client]]:
    """Return a name for the store that holds no secret, and a function that makes a client."""
    scheme = settings.store_url.partition("://")[0]
    try:
        kind, tls = _SCHEMES[scheme]
        parsed = [_parse(url, 26379 if kind == "sentinel" else 6379) for url in settings.store_url.split(";")]
    except (KeyError, ValueError):
        parsed = []
    if not parsed or (kind == "plain" and len(parsed) > 1):
        raise InvalidSetting(f"ckpt_store_url is not a Redis URL that can be used. {_FORMS}")
    nodes = [(found.pop("host"), found.pop("port")) for found in parsed]

    timeout = max(2.0, settings.lease / 3)
    options: ClientOptions = {"socket_connect_timeout": timeout, "socket_timeout": max(10.0, settings.lease)}
    for found in (_UNCAPPED, *reversed(parsed), settings.store_options):
        options.update(found)
    if tls:
        options["ssl"] = True
    if isinstance(options.get("ssl_cert_reqs"), str):  # Celery's spelling is CERT_REQUIRED
        options["ssl_cert_reqs"] = options["ssl_cert_reqs"].lower().removeprefix("cert_")
    label = f"{scheme}://{';'.join(f'{host}:{port}' for host, port in nodes)}/{options.get('db', 0)}"
    sentinel = {name: options.pop(name, None) for name in ("master_name", "sentinel_kwargs", "min_other_sentinels")}
    _check(kind, options, sentinel["master_name"])

    def connect() -> object:
        if kind == "cluster":
            unnumbered = {name: value for name, value in options.items() if name != "db"}
            return redis.RedisCluster(startup_nodes=[ClusterNode(*node) for node in nodes], **unnumbered)
        # The engine does the retrying, and a client should hear of an outage quickly.
        once: ClientOptions = {"retry": Retry(NoBackoff(), 0)}
        if kind == "plain":
            return _FollowingPrimary(*nodes[0], **once | options)
        trust = {name: value for name, value in options.items() if tls and name.startswith("ssl")}
        asking = {"socket_timeout": timeout, **_UNCAPPED, **once, **trust}
        manager = _Sentinels(nodes, sentinel["min_other_sentinels"] or 0, asking | (sentinel["sentinel_kwargs"] or {}))
        return manager.master_for(sentinel["master_name"], **once | options)

    return label, cast(Callable[[], Client], connect)


def _parse(url: str, default_port: int) -> ClientOptions:
    url = "redis://" + url.partition("://")[2]
    parts = urlsplit(url)
    # A / ? or # in a password cuts the address short, and redis-py reads a bad database number as 0.
    if "@" in parts.path + parts.query + parts.fragment or not f"0{parts.path.strip('/')}".isdigit():
        raise ValueError
    found: ClientOptions = {"host": "localhost", "port": default_port, **parse_url(url)}
    return found


def _check(kind: str, options: ClientOptions, master_name: object) -> None:
    if kind == "sentinel" and not master_name:
        raise InvalidSetting("A Sentinel store needs the master's name: ckpt_store_options = {'master_name': ...}.")
    if kind == "cluster" and options.get("db"):
        raise InvalidSetting("Redis Cluster has only database 0. Use ckpt_namespace to keep apps apart.")
    if options.get("decode_responses") or options.get("read_from_replicas") or options.get("load_balancing_strategy"):
        raise InvalidSetting("ckpt_store_options may not decode responses or read from replicas. Remove that option.")
    if kind != "cluster":
        try:
            redis.Redis(**options)  # connects to nothing
        except (TypeError, ValueError, redis.RedisError) as error:
            raise InvalidSetting(f"Bad ckpt_store_url or ckpt_store_options: {error}") from None
