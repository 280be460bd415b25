"""Tags, `find_runs`, `count_runs`, and the filters that have an index."""

from dataclasses import replace

import pytest

from celery_ckpt import InvalidChain, InvalidFilter, Run, chain, count_runs, find_runs, group
from celery_ckpt.dashboard import create_app
from celery_ckpt.store.redis.backend import RedisBackend
from tests.support.kinds import on_each_store
from tests.support.lab import Lab

# Pairs that a collation, a pattern, a separator or an encoding could take for one another.
LOOKALIKES = [
    *(("k", value) for value in ("a", "A", "a ", "á", "a\u0301", "", "%", "_", "*", "a\0", "a\0b", "\n", "'; --")),
    *(("k", value) for value in ("\ud800", "\U0001f600", "\ud83d\ude00", "7", "07", "7.0", "\U0001f600" * 200)),
    *(("a=b", "c"), ("a", "b=c"), ("K", "a"), ("base64", "YQ=="), ("<b>", "[red]"), ("é" * 200, "a")),
]


def ids(lab, **filters):
    return [run.id for run in find_runs(lab.app, **filters)]


def listed(lab, *options):
    return [run["id"] for run in lab.cli("ls", "--json", *options)]


@on_each_store
def test_tags_are_exact_text(lab, shop):
    for number, (key, value) in enumerate(LOOKALIKES):
        lab.start(shop.fetch.s("a"), run_id=f"r{number}", tags={key: value})
    for number, (key, value) in enumerate(LOOKALIKES):
        [found] = find_runs(lab.app, tags={key: value})
        assert (found.id, found.status().tags) == (f"r{number}", {key: value})
    assert listed(lab, "--tag", "a=b=c") == ids(lab, tags={"a": "b=c"})
    assert listed(lab, "--tag", '{"a=b": "c"}') == ids(lab, tags={"a=b": "c"})
    assert listed(lab, "--tag", "k=") == ids(lab, tags={"k": ""})
    assert listed(lab, "--tag", "k=a", "--tag", "k=A") == []
    shown = lab.cli("ls")
    assert "<b>=[red]" in shown
    assert r"k=a\x00b" in shown


@on_each_store
def test_filters_combine_and_counts_agree(lab, shop):
    shop.closed.add("b")
    for run_id, name, task, tags in (
        ("order:1", "a", shop.pay, {"customer": "1", "region": "eu"}),
        ("order:2", "b", shop.pay, {"customer": "1", "region": "us"}),
        ("Order:3", "c", shop.approve, {"customer": "2", "region": "eu"}),
        ("other", "d", shop.post, None),
    ):
        lab.start(shop.fetch.s(name), task.s(), run_id=run_id, tags=tags)
    states = {run.id: run.state for run in find_runs(lab.app)}
    assert states == {"other": "SUCCESS", "Order:3": "WAITING", "order:2": "FAILURE", "order:1": "SUCCESS"}
    for filters, expected in (
        ({}, list(states)),
        ({"tags": {"customer": "1"}}, ["order:2", "order:1"]),
        ({"tags": {"customer": "1", "region": "eu"}}, ["order:1"]),
        ({"tags": {"customer": "1"}, "state": "FAILURE"}, ["order:2"]),
        ({"state": ["FAILURE", "WAITING"]}, ["Order:3", "order:2"]),
        ({"task": shop.pay}, ["order:2", "order:1"]),
        ({"task": "fetch", "tags": {"region": "eu"}}, ["Order:3", "order:1"]),
        ({"task": "Fetch"}, []),
        ({"prefix": "order:"}, ["order:2", "order:1"]),
        ({"prefix": "O", "tags": {"region": "eu"}}, ["Order:3"]),
        ({"tags": {"customer": "3"}}, []),
    ):
        assert ids(lab, **filters) == expected, filters
        counts = count_runs(lab.app, **filters)
        assert sorted(counts.elements()) == sorted(states[run_id] for run_id in expected), filters
    assert (count_runs(lab.app)["PARKED"], ids(lab, limit=1), ids(lab, limit=0)) == (0, ["other"], [])


def import_copies(lab, model, times, **fields):
    """Copies of a run, named by number, each with its time of storing and of its last change."""
    store = lab.engine.store
    whole = store.read_whole(model)
    for number, (created_at, updated_at) in enumerate(times):
        record = replace(whole.record, id=f"{number:03}", created_at=created_at, updated_at=updated_at, **fields)
        assert store.import_run(replace(whole, record=record))
    store.erase(model)


@on_each_store
def test_pages_miss_and_repeat_no_run_though_many_share_an_instant(lab, shop, monkeypatch):
    monkeypatch.setattr("celery_ckpt.ops.search._MAX_PAGE", 7)
    lab.start(shop.fetch.s("a"), tags={"customer": "1"})
    import_copies(lab, "run", [(1e9 + number // 20, 1e9 + 3) for number in range(50)])
    expected = [f"{number:03}" for number in reversed(range(50))]
    assert ids(lab, tags={"customer": "1"}, limit=None) == ids(lab, task="fetch", limit=None) == expected
    assert ids(lab, tags={"customer": "1"}, limit=31) == expected[:31]
    assert count_runs(lab.app, tags={"customer": "1"}) == {"SUCCESS": 50}


@on_each_store
def test_updated_within_finds_old_runs_that_have_changed(lab, shop):
    lab.start(shop.approve.s("a"), tags={"customer": "1"})
    now = lab.engine.store.backend.now()
    ages = [(9e5, 9e5), (8e5, 3700), (7e5, 3500), (6e5, 6e5), (3620, 3610), (3615, 3560), (100, 100)]
    import_copies(lab, "run", [(now - stored, now - changed) for stored, changed in ages])
    assert listed(lab, "--updated-within", "1h") == ["006", "005", "002"]
    Run("000", lab.app).signal("approval", True, subject="a")
    Run("003", lab.app).cancel()
    assert listed(lab, "--updated-within", "1h", "--tag", "customer=1") == ["006", "005", "003", "002", "000"]
    assert listed(lab, "--updated-within", "1m", "--state", "REVOKED") == ["003"]
    assert listed(lab, "--updated-within", "1h", "--older-than", "1d", "--newer-than", "9d") == ["003", "002"]
    cursor = lab.cli("ls", "--json", "--updated-within", "1h", "--limit", 3)[-1]["cursor"]
    assert listed(lab, "--updated-within", "1h", "--after", cursor) == ["002", "000"]


@on_each_store
def test_the_index_of_tasks_follows_replacements_and_rewinds(lab, shop):
    shop.replacement = lambda: group(shop.fetch.si("a"), shop.fetch.si("b"))
    run = lab.start(shop.fan.s())
    assert (ids(lab, task="fetch"), ids(lab, task="report")) == (["run"], [])
    shop.replacement = lambda: shop.report.si([])
    run.rewind("fan")
    assert (ids(lab, task="fetch"), ids(lab, task="report"), count_runs(lab.app, task="fetch")) == ([], ["run"], {})


@on_each_store
def test_children_inherit_tags_and_are_found_by_their_parent(lab, shop):
    @lab.task
    def send(task, _):
        chain(shop.fetch.s("sent")).apply_async(run_id="sent")

    grandchild = chain(shop.fetch.si("b"), run_id="grandchild")
    child = chain(shop.fetch.s("a"), grandchild, run_id="child", tags={"merchant": "7", "night": "own"})
    lab.start(child, send.s(), tags={"tenant": "acme", "night": "1"}).get()
    assert Run("grandchild", lab.app).status().tags == {"tenant": "acme", "night": "own", "merchant": "7"}
    assert sorted(ids(lab, tags={"tenant": "acme"})) == ["child", "grandchild", "run"]
    assert (sorted(ids(lab, parent_run=lab.run)), ids(lab, parent_run="child")) == (["child", "sent"], ["grandchild"])
    lab.start(child, run_id="second parent").get()
    assert (ids(lab, parent_run="run"), ids(lab, parent_run="second parent")) == (["sent"], ["child"])


@on_each_store
def test_pruning_leaves_no_trace_of_a_tag_and_an_export_keeps_it(lab, shop, tmp_path):
    lab.start(shop.fetch.s("a"), tags={"customer": "ann"})
    lab.cli("export", "--tag", "customer=ann", "-o", tmp_path / "runs.jsonl")
    lab.cli("prune", "--state", "SUCCESS", "--older-than", 0, "--yes")
    assert (ids(lab, tags={"customer": "ann"}), lab.engine.store.run_record("run").tags) == ([], None)
    if isinstance(backend := lab.engine.store.backend, RedisBackend):
        with backend.server.client() as client:
            assert client.keys(f"{backend.keys.prefix}runs:*") == [backend.keys.runs("PRUNED").encode()]
    else:
        with backend.database.transaction("read") as connection:
            assert connection.exec_driver_sql("SELECT * FROM ckpt_terms").all() == []
    other = Lab(
        {"ckpt_store_url": f"sqlite:///{tmp_path / 'other.db'}", "ckpt_namespace": lab.engine.settings.namespace}
    )
    other.cli("import", tmp_path / "runs.jsonl")
    assert ids(other, tags={"customer": "ann"}, task="fetch") == ["run"]
    other.close()


def test_tags_are_shown_as_text_and_pick_runs_to_act_on(lab, shop):
    for name in ("<i>", "b"):
        shop.approve.apply_async([name], run_id=name, tags={"customer": name})
    assert "tags: customer=<i>" in lab.cli("show", "<i>")
    assert lab.cli("show", "b", "--json")["tags"] == {"customer": "b"}
    browser = create_app(lab.app, authorize=lambda request: "ops").test_client()
    page = browser.get("/", query_string={"tag": "customer=<i>"}).text
    assert ("customer=&lt;i&gt;" in page, "customer=b" in page, "<i>" in page) == (True, False, False)
    assert browser.get("/?tag=customer").status_code == 400
    lab.cli("cancel", "--tag", "customer=b", "--yes")
    assert ids(lab, state="REVOKED") == ["b"]
    assert "Write it as KEY=VALUE" in lab.cli("ls", "--tag", "customer", code=2)


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"customer": 7}, "Pass str"),
        ({"customer": None}, "not all text"),
        (["customer"], "not list"),
        ({"": "a"}, "1 to 200"),
        ({"k": "a" * 201}, "1 to 200"),
        ({str(number): "" for number in range(21)}, "limit is 20"),
    ],
)
def test_bad_tags_are_refused(lab, shop, tags, cause):
    for canvas in (chain(shop.fetch.s("a"), tags=tags), chain(chain(shop.fetch.s("a"), run_id="child", tags=tags))):
        with pytest.raises(InvalidChain, match=cause):
            canvas.apply_async(run_id="run")
    for look in (find_runs, count_runs):
        with pytest.raises(InvalidFilter, match=cause):
            look(lab.app, tags=tags)
    assert ids(lab) == []


@pytest.mark.parametrize(
    "filters",
    [{"state": "DONE"}, {"state": []}, {"task": ""}, {"parent_run": ""}, {"prefix": 7}, {"limit": -1}, {"limit": True}],
    ids=str,
)
def test_a_bad_filter_does_not_read_as_none(lab, filters):
    with pytest.raises(InvalidFilter, match=next(iter(filters))):
        find_runs(lab.app, **filters)


def test_tags_that_are_no_dict_stay_a_lone_tasks_own_option(lab, shop):
    lab.app.conf.task_always_eager, routed = False, []
    lab.app.conf.task_routes = [lambda name, args, kwargs, options, **_: routed.append(options["tags"])]
    assert not isinstance(shop.fetch.apply_async(["a"], tags=["eu"], queue=None), Run)
    assert routed == [["eu"]]
