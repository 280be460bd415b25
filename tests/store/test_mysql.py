"""What only MySQL and MariaDB can get wrong."""

import pytest
import sqlalchemy as sa


@pytest.mark.parametrize("store_conf", ["mariadb", "mysql"], indirect=True)
def test_every_table_is_innodb_whatever_the_servers_default(make_store):
    store = make_store()
    store.identity()
    query = sa.text("SELECT DISTINCT engine FROM information_schema.tables WHERE table_schema = DATABASE()")
    with store.backend.database.transaction("read") as connection:
        assert connection.scalars(query).all() == ["InnoDB"]
