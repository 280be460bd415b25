"""Finds Redis settings under which an acknowledged write can be lost."""

import logging
from contextlib import suppress
from typing import cast

import redis

from celery_ckpt.store.backend import Hazard
from celery_ckpt.store.redis.clients import Client

log = logging.getLogger("celery_ckpt")


def find_hazards(client: Client, key: str, label: str) -> list[Hazard]:
    """Return the eviction and persistence settings that can lose runs, on the server that has `key`."""
    if isinstance(client, redis.RedisCluster):
        client = cast(Client, client.get_redis_connection(client.get_node_from_key(key)))
    settings, found = _settings(client), []
    if not settings:
        log.info("%s allows neither CONFIG nor INFO, so check its persistence and eviction yourself.", label)
    if settings.get("maxmemory-policy", "").startswith("allkeys"):
        found.append(
            Hazard(f"{label} may evict runs, and links would run again. Set maxmemory-policy to noeviction.", True)
        )
    if settings.get("appendonly") == "no":
        found.append(Hazard(f"{label} loses commits when it restarts. Set appendonly yes and appendfsync always."))
    elif settings.get("appendfsync", "always") != "always":
        found.append(Hazard(f"{label} can lose its last commits if its machine fails. Set appendfsync always."))
    return found


def _settings(client: Client) -> dict[str, str]:
    with suppress(redis.ResponseError):
        found: dict[str, str] = client.config_get("maxmemory-policy") | client.config_get("append*")
        return found
    # Hosted services often deny CONFIG. INFO tells all but appendfsync.
    with suppress(redis.ResponseError):
        info = client.info()
        aof = {"0": "no", "1": "yes"}.get(str(info.get("aof_enabled")), "")
        return {"maxmemory-policy": str(info.get("maxmemory_policy", "")), "appendonly": aof}
    return {}
