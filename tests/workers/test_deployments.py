"""Stores as they are met with in production: shared, restricted and behind passwords."""

import pytest

from celery_ckpt import UnknownRun
from tests.support.servers.sql import PASSWORD
from tests.support.site import LEASE, result
from tests.support.waiting import holds


@pytest.mark.parametrize("store", ["postgres", "redis"])
def test_two_apps_on_one_store_never_see_sweep_or_send_each_others_runs(make_site, new_store, store):
    shared = new_store(store)
    ours, theirs = (make_site(None, **shared | {"ckpt_namespace": name}) for name in ("payroll", "billing"))
    theirs.worker()
    crashing = ours.worker()
    ours.out.set("kill worker after_claim a")
    crashed = ours.chain("a").apply_async(run_id="night")
    crashing.container.wait()
    lost = ours.chain("b").delay()
    ours.broker.wipe()

    with pytest.raises(UnknownRun):
        theirs.run("night").status()
    assert result(theirs.chain("a").apply_async(run_id="night")) == ["a"]
    before = crashed.status().revision
    holds(lambda: crashed.status().revision == before and theirs.out.names() == ["a"], 2 * LEASE)

    ours.worker()
    assert (result(crashed), result(lost)) == (["a"], ["b"])
    assert ours.out.effects("a")[0]["key"] != theirs.out.effects("a")[0]["key"]


@pytest.mark.parametrize(("driver", "by"), [("psycopg", "command"), ("psycopg2", "script")])
def test_behind_pgbouncer_in_a_schema_under_a_role_with_no_ddl_rights(make_site, shared_server, driver, by):
    admin = shared_server("pgbouncer").new_store(driver)
    url = admin["ckpt_store_url"]
    with shared_server("postgres").connect(url.rpartition("/")[2]) as connection:
        if not connection.execute("SELECT FROM pg_roles WHERE rolname = 'app'").rowcount:
            connection.execute("CREATE ROLE app LOGIN")
        site = make_site(None, **admin | {"ckpt_store_url": url.replace("postgres@", "app@")})
        refused = site.command("ckpt", "ls")
        assert (refused.returncode, "ckpt db upgrade" in refused.errors) == (4, True)

        if by == "command":
            assert site.command("ckpt", "db", "upgrade", **admin).output == "The store is at version 0002.\n"
        else:
            connection.execute(site.command("ckpt", "db", "upgrade", "--sql").output)
        connection.execute('GRANT USAGE ON SCHEMA "Long work" TO app')
        connection.execute('GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA "Long work" TO app')
        connection.execute('GRANT USAGE ON ALL SEQUENCES IN SCHEMA "Long work" TO app')
        schemas = connection.execute("SELECT DISTINCT schemaname FROM pg_tables WHERE tablename LIKE 'ckpt%'")
        assert schemas.fetchall() == [("Long work",)]

    worker = site.worker(concurrency=2)
    site.out.set("kill child after_body b")
    runs = [site.chain("abc").delay() for _ in range(10)]
    assert [result(run) for run in runs] == [["a", "b", "c"]] * 10
    assert "Cannot use the store" not in worker.logs()


@pytest.mark.parametrize("store", ["postgres", "mariadb", "redis", "redis-cluster"])
def test_a_password_appears_in_no_log_or_output(make_site, store):
    site = make_site(store, result_backend=None)
    url = site.conf["ckpt_store_url"]
    assert PASSWORD in url
    # PostgreSQL trusts the tests, so it is given a user that it does not know.
    refused = url.replace(PASSWORD, f"{PASSWORD}x").replace("postgres:", "nobody:")
    wrong = site.worker("-l", "DEBUG", "-Q", "elsewhere", ckpt_store_url=refused)
    right = site.worker("-l", "DEBUG")
    assert result(site.chain("a").delay()) == ["a"]
    wrong.assert_log_exists("heartbeat failed")

    commands = [
        site.command("ckpt", "show", "unknown"),
        site.command("ckpt", "ls", ckpt_store_url=refused),
        site.command("report"),
    ]
    printed = [done.output + done.errors for done in commands]
    printed.append(str(site.control().inspect(limit=2, timeout=30).conf()))
    for text, expected in zip(printed, ("No such run", "Cannot use", "ckpt_store_url", "ckpt_store_url"), strict=True):
        assert expected in text
    assert PASSWORD not in "".join([*printed, wrong.logs(), right.logs()])
