"""Which tests run when. Each is a pattern for a test's id."""

import os
import re
import zlib
from collections import defaultdict

THOROUGH = bool(os.environ.get("THOROUGH"))

# Slow cases of tests that always run on some other store, broker or pool.
_ONLY_WHEN_THOROUGH = (
    r"^(?!.*(conformance|fault_point|test_sql|behind_a_proxy)).*\bmysql\b",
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
    r"a_known_bug_is_found\[(?!members|restore|call-after|cancel|row-|bulk)",
    r"conformance_(outbox|sweeps).*\[(mysql|redis-cluster)",
    r"shows_in_the_backend_the_log_and_events\[PARKED",
    r"/night/(?!.*never_exceeded).*mariadb",
    r"/night/test_on_workers.*(never_exceeded|an_undo).*\[sqlite",
    r"conformance_semaphores.*\[(pgbouncer|redis-(tls|sentinel))",
    r"fault_point\[(sqlite|redis)-.*-(after_claim|after_publish)-True",
    r"fault_point\[postgres-.*-(after_body|after_commit)-True",
    r"consumer_timeout.*\[quorum",
    r"conformance_(attempts|runs|outbox).*\[(pgbouncer\]|redis-tls|redis-sentinel)",
    r"test_state_machine.*\[postgres",
    r"test_(busy_runs|observing).*\[redis",
    r"each_commit_gives_one_run.*\[(sqlalchemy-(sqlite|mariadb)|django-postgres)",
    r"/app/test_(within|reading)\.py.*(outlives|every_way|one_links).*mariadb",
    r"/dashboard/test_(pages|served).*mariadb",
    r"a_double_click.*\[failed-Cancel",
    r"hands_a_loop_over\[by the setting|apart_from_live_runs\[by default",
    r"spends_no_delivery\[threads|too_large_parks.*\[quorum|where_it_waited\[threads|in_silence\[sqs|prunes_them\[threads",
    r"memory_alarm|the_default_exchange|refuses_for_now_is_waited_for\[has",
    r"the_primary_is_used\[psycopg2|wait_for_redis\[redis-cluster",
)
# Of a test's cases that differ only in their store, CI plays one if it has workers, or else two. These play on all.
_ON_EVERY_STORE = (
    r"fault_point|never_exceeded|behind_a_proxy|each_commit_gives|test_round_trips|frozen_in_a_write",
    "new_primary",
)
_STORE = r"(?<=[\[-])(sqlite|postgres|pgbouncer|mariadb|redis-cluster|redis)(?=[\]-])"
# These need packages that only `THOROUGH=1 make test` installs.
_NEED_ADDONS = (r"test_(schedulers|flower)\.py", r"test_typing\.py.*(pyright|with celery-types)")
_EDGE = (
    r"/(unit|canvas)/",
    r"test_(resume|retries|stopping|fusing)\.py",
    r"\[sqlite\]$",
    r"test_atomic\.py.*sqlite",
    r"test_aget_ends|starts_at_once.*sqlite|through_forward_references",
    r"test_conformance_guards.*\[postgres",
    r"fault_point\[sqlite-redis",
    r"new_primary\[(redis|mariadb)|prunes_them\[prefork",
)
# Their time goes into starting servers and processes, or into rules that no version of Celery touches.
_NOT_EDGE = (
    r"test_(like_stock|requests_like_stock|state_machine|broker|django|connections)",
    r"(?<!new_primary\[)\b(classic|quorum|mariadb)\b",
    r"than_one_batch|/simulator/",
    r"test_(busy_runs|observing|on_workers)\.py|thaws|/app/test_finding",
)


def _among(patterns, test_id):
    return any(re.search(pattern, test_id) for pattern in patterns)


def is_wanted(test_id):
    return THOROUGH or not _among((*_ONLY_WHEN_THOROUGH, *_NEED_ADDONS), test_id)


def on_other_stores(test_ids, played):
    """The cases that are left to THOROUGH, so that each test meets so many stores. The tests take turns at them."""
    alike = defaultdict(list)
    for test_id in () if THOROUGH else test_ids:
        if not _among(_ON_EVERY_STORE, test_id):
            alike[re.sub(_STORE, "", test_id, count=1)].append(test_id)
    return {
        one
        for key, ids in alike.items()
        for place, one in enumerate(ids)
        if (place - zlib.crc32(key.encode())) % len(ids) >= played
    }


def is_edge(test_id):
    return _among(_EDGE, test_id) and not _among(_NOT_EDGE, test_id)
