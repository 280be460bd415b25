"""Which tests run when. Each is a pattern for a test's id."""

import os
import re

THOROUGH = bool(os.environ.get("THOROUGH"))

# Slow cases of tests that always run on some other store, broker or pool.
_ONLY_WHEN_THOROUGH = (
    r"^(?!.*(conformance|fault_point|test_sql)).*\bmysql\b",
    r"/(paying|lifecycle|ops|canvas)/.*[\[-]mariadb",
    r"conformance_(guards|sweeps|graphs|outbox).*\[(redis-tls|redis-sentinel|pgbouncer(?!-psycopg2))",
    r"conformance_(guards|graphs|runs).*\[mysql",
    r"fault_point\[mysql",
    r"test_(sick_runs|round_trips).*\[(mariadb|pgbouncer)",
    r"larger_than_one_batch\[(pgbouncer|mysql|redis-)",
    r"fault_point\[(mariadb|pgbouncer).*-True",
    r"does_not_multiply\[redis",
    r"wiped_again_and_again\[sqlite",
    r"broker_is_away\[classic-restart",
    r"consumer_timeout.*-gevent",
    r"keeps_the_lease_until_the_link_ends\[gevent",
    r"outage_longer_than_a_lease.*\[mariadb-freeze",
    r"a_long_one_keeps_its_lease\[mariadb",
    r"migrate_and_write_at_once\[(pgbouncer|mariadb)",
    r"happen_once_under_kills\[sqlite",
    r"sending_on_commit\[mariadb",
    r"touches_nothing_live_and_cleans_up\[postgres",
    r"a_public_statement\[bom",
    r"test_(state_machine|store_faults|kills)\.py.*\[mariadb(?!-before the commit)",
    r"happen_once_under_kills\[postgres-mariadb",
    r"ends_for_idling.*\[(mariadb|postgres-before)",
    r"sending_on_commit\[postgres",
    r"/addons/test_context.*without-sentry",
    r"fault_point\[.*-gevent-.*-True",
    r"broker_is_away\[classic",
    r"wiped_again_and_again\[redis",
    r"keeps_the_lease_until_the_link_ends\[threads",
    r"every_way_of_sending_a_link\[signal-redis-classic",
    r"outage_longer_than_a_lease.*\[redis-freeze",
    r"only_what_is_new.*\[(nested|chunks of one)",
    r"a_known_bug_is_found\[(?!members|errback|restore|call-after|cancel|send|undo-past|redo|children|deadline|no-relay|commit-not|row-)",
    r"conformance_(outbox|sweeps).*\[(mysql|redis-cluster)",
    r"shows_in_the_backend_the_log_and_events\[PARKED",
    r"/night/(?!.*never_exceeded).*mariadb",
    r"/night/test_on_workers.*(never_exceeded|an_undo).*\[sqlite",
    r"conformance_semaphores.*\[(pgbouncer|redis-(tls|sentinel))",
)
# These need packages that only `THOROUGH=1 make test` installs.
_NEED_ADDONS = (r"test_(schedulers|flower)\.py", r"test_typing\.py.*(pyright|with celery-types)")
_EDGE = (
    r"/(unit|canvas)/",
    r"test_(resume|retries|stopping|fusing)\.py",
    r"\[sqlite\]$",
    r"test_atomic\.py.*sqlite",
    r"test_conformance_guards.*\[postgres",
    r"fault_point\[sqlite-redis",
)
# Their time goes into starting servers and processes, or into rules that no version of Celery touches.
_NOT_EDGE = (
    r"test_(like_stock|requests_like_stock|state_machine|broker|django|connections)",
    r"\b(classic|quorum|mariadb)\b",
    r"than_one_batch|/simulator/",
)


def _among(patterns, test_id):
    return any(re.search(pattern, test_id) for pattern in patterns)


def is_wanted(test_id):
    return THOROUGH or not _among((*_ONLY_WHEN_THOROUGH, *_NEED_ADDONS), test_id)


def is_edge(test_id):
    return _among(_EDGE, test_id) and not _among(_NOT_EDGE, test_id)
