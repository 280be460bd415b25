"""The names by which tests ask for a store."""

import pytest

SQL_STORES = ["sqlite", "postgres", "pgbouncer", "pgbouncer-psycopg2", "mariadb", "mysql"]
STORES = [*SQL_STORES, "redis", "redis-tls", "redis-sentinel", "redis-cluster"]
# One for each kind of server.
SERVER_STORES = ["postgres", "mariadb", "mysql", "redis"]

on_each_store = pytest.mark.parametrize("lab", ["sqlite", "postgres", "mariadb", "redis"], indirect=True)
