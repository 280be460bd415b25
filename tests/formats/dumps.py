"""Each kind of store to text and back, by the database's own means."""

import json
import sqlite3
import subprocess
from contextlib import closing

import redis
import sqlalchemy as sa

from tests.support.servers.base import program

FILES = {"sqlite": "sqlite.sql", "postgres": "postgres.sql", "mariadb": "mariadb.sql", "redis": "redis.json"}


def dump(kind, url):
    place = sa.make_url(url)
    if kind == "sqlite":
        with closing(sqlite3.connect(place.database)) as connection:
            return "\n".join(connection.iterdump())
    if kind == "redis":
        with redis.Redis.from_url(url) as client:
            return json.dumps({key.decode(): _contents(client, key) for key in sorted(client.keys())}, indent=1)
    if kind == "postgres":
        text = _run("pg_dump", place, "--no-owner", "--no-privileges")
        return "\n".join(
            line for line in text.splitlines() if line and not line.startswith(("--", "\\restrict", "\\un"))
        )
    return _run("mariadb-dump", place, "--compact", "--hex-blob")


def load(kind, url, text):
    place = sa.make_url(url)
    if kind == "sqlite":
        with closing(sqlite3.connect(place.database)) as connection:
            connection.executescript(text)
    elif kind == "redis":
        with redis.Redis.from_url(url) as client:
            for key, found in json.loads(text).items():
                if "scores" in found:
                    client.zadd(key, found["scores"])
                else:
                    client.hset(key, mapping={name: data.encode("latin-1") for name, data in found["fields"].items()})
    elif kind == "postgres":
        _run("psql", place, "--set=ON_ERROR_STOP=1", text=text)
    else:
        _run("mariadb", place, text=text)


def _contents(client, key):
    if client.type(key) == b"zset":
        return {"scores": {name.decode(): score for name, score in client.zrange(key, 0, -1, withscores=True)}}
    return {"fields": {name.decode(): data.decode("latin-1") for name, data in sorted(client.hgetall(key).items())}}


def _run(name, place, *options, text=None):
    if name.startswith("mariadb"):
        login = ["--no-defaults", f"--user={place.username}", f"--password={place.password}"]
        command = [program(name, "mariadb-server"), *login]
    else:
        command = [program(name, "postgresql"), f"--username={place.username}"]
    command += [f"--host={place.host}", f"--port={place.port}", *options, place.database]
    return subprocess.run(command, input=text, check=True, capture_output=True, text=True).stdout
