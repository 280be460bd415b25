"""Warns about Redis settings under which an acknowledged write can be lost."""

import logging
from contextlib import suppress
from typing import Any

import redis

log = logging.getLogger("celery_ckpt")


def warn_if_lossy(client: Any, key: str, label: str) -> None:
    if isinstance(client, redis.RedisCluster):
        client = client.get_redis_connection(client.get_node_from_key(key))
    found = _settings(client)
    if not found:
        log.info("%s allows neither CONFIG nor INFO, so check its persistence and eviction yourself.", label)
    if found.get("maxmemory-policy", "").startswith("allkeys"):
        log.warning("%s may evict runs, and links would run again. Set maxmemory-policy to noeviction.", label)
    if found.get("appendonly") == "no":
        log.warning("%s loses commits when it restarts. Set appendonly yes and appendfsync always.", label)
    elif found.get("appendfsync", "always") != "always":
        log.warning("%s can lose its last commits if its machine fails. Set appendfsync always.", label)


def _settings(client: Any) -> dict[str, str]:
    with suppress(redis.ResponseError):
        found: dict[str, str] = client.config_get("maxmemory-policy") | client.config_get("append*")
        return found
    # Hosted services often deny CONFIG. INFO tells all but appendfsync.
    with suppress(redis.ResponseError):
        info = client.info()
        aof = {0: "no", 1: "yes"}.get(info.get("aof_enabled"), "")
        return {"maxmemory-policy": str(info.get("maxmemory_policy", "")), "appendonly": aof}
    return {}
