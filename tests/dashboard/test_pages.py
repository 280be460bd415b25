"""The dashboard's rules, over WSGI."""

import html
import os
import re

import pytest
from celery import group

from celery_ckpt import InvalidSetting, chain
from celery_ckpt.dashboard import create_app
from celery_ckpt.model import formats
from celery_ckpt.ops import details, queries
from tests.ops.conftest import NASTY
from tests.support.dashboard import ANN, client_of, form_of, get, preview_of
from tests.support.kinds import on_each_store
from tests.unit.conftest import local  # noqa: F401


@pytest.mark.parametrize(
    ("name", "label", "value", "result"),
    [
        ("nasty", "Resume", None, "fail"),
        ("failed", "Skip", '"by hand"', "by hand"),
        ("doubt", "It happened", "7", 7),
        ("doubt", "It did not happen", None, 1),
        ("waiting", "Approve", None, True),
        ("changed", "Use the new inputs", None, "fail"),
        ("changed", "Keep the old result", None, "fail"),
        ("crashed", "Run it again", None, "pay"),
    ],
)
def test_each_action_has_a_preview_and_history_says_who(lab, runs, name, label, value, result):
    client, run, runs.fixed = client_of(lab), getattr(runs, name), True
    revision = run.status().revision
    url, fields = form_of(client, run, label)
    assert run.status().revision == revision
    assert client.post(url, data=fields | {"value": value, "reason": "checked"}, auth=ANN).status_code == 303
    assert (run.get(), run.history()[revision].who, run.history()[revision].why) == (
        result,
        "ann (dashboard)",
        "checked",
    )


def test_an_action_from_a_stale_page_is_refused(lab, runs):
    client = client_of(lab)
    url, fields = form_of(client, runs.failed, "Skip")
    runs.failed.resume()
    assert client.post(url, data=fields | {"value": "1"}, auth=ANN).status_code == 409
    assert runs.failed.state == "FAILURE"


def test_who_may_look_and_act(lab, runs):
    with pytest.raises(InvalidSetting, match="needs `authorize`"):
        create_app(lab.app)
    client = client_of(lab)
    url, fields = form_of(client, runs.failed, "Cancel")
    for status, changes in [
        (401, {"auth": None}),
        (401, {"auth": ("ann", "wrong")}),
        (401, {"auth": ("nobody", "")}),
        (400, {"headers": {"Host": "other.example"}}),
        (403, {"data": fields | {"csrf": "é"}}),
        (403, {"headers": {"Origin": "http://localhost:81"}}),
        (403, {"headers": {"Sec-Fetch-Site": "same-site"}}),
    ]:
        assert client.post(url, **{"data": fields, "auth": ANN} | changes).status_code == status
    assert client_of(lab).post(url, data=fields, auth=ANN).status_code == 403  # no cookie
    read_only = client_of(lab, actions=False)
    assert "Cancel" not in get(read_only, "/run", id="failed")
    read_only.set_cookie("ckpt_csrf", fields["csrf"])
    assert read_only.post(url, data=fields, auth=ANN).status_code == 403
    for answer, status in ((None, 403), (True, 403), ("bob", 200)):
        get(client_of(lab, credentials=None, authorize=lambda request, answer=answer: answer), "/", status)
    assert runs.failed.state == "FAILURE"


def test_every_page_keeps_text_as_text_and_honours_the_redaction_hook(lab, runs):
    lab.start(runs.pay.s(NASTY + "the bank is closed", "wait"), run_id="about it")
    client = client_of(lab, redact=lambda text: text.replace("the bank is closed", "(hidden)"))
    seen, pending = set(), ["/ops/ckpt/"]
    while pending:
        page = get(client, pending.pop())
        assert not re.search("<script>|<b>|\x1b|\u202e|the bank is closed", page)
        found = {html.unescape(url) for url in re.findall(r'<a [^>]*href="([^"]*)"', page)} - seen
        seen |= found
        pending += found
    assert len(seen) > 50
    assert "&lt;script&gt;" in get(client, "/link", id=NASTY, link="<b>[i]\x1b")
    assert "(hidden)" in get(client, "/inbox")
    for path, status, query in [
        ("/run", 404, {"id": "no"}),
        ("/run", 400, {"id": "\0"}),
        ("/", 400, {"state": "x"}),
        ("/", 200, {"task": "\0"}),
    ]:
        get(client, path, status, **query)


class Bomb:
    loaded = 0

    def __reduce__(self):
        return explode, ()


def explode():
    Bomb.loaded += 1
    return Bomb()


def test_nothing_is_unpickled_to_be_shown(lab):
    lab.app.conf.update(accept_content=["json", "pickle"], task_serializer="pickle")

    @lab.task
    def make(self):
        return Bomb()

    lab.start(make.s())
    loaded = Bomb.loaded
    assert "not shown" in get(client_of(lab), "/link", id="run", link="make")
    lab.cli("show", "run")
    assert Bomb.loaded == loaded > 0


def test_the_page_of_a_group_of_ten_thousand_stays_small(local):  # noqa: F811
    run = chain(
        local.tasks.count.s(0), group(local.tasks.count.s() for _ in range(10_000)), local.tasks.show.s()
    ).delay()
    client = client_of(local)
    page = get(client, "/run", id=run.id)
    assert (len(page) < 100_000, "10,002 links" in page, "Page 1 of 201" in page) == (True, True, True)
    assert "10,000 links" in get(client, "/graph", id=run.id)
    assert "count#9876" in get(client, "/run", id=run.id, find="9876")


def test_a_sent_run_leads_to_its_sender_whose_changed_send_can_be_let_through(lab):
    payees, sent = ["A"], []
    pay = lab.task(lambda task, payee: payee, name="pay")
    run = lab.start(lab.task(lambda task: sent.append(chain(pay.s(payees[0])).delay()), name="sender").s())
    payees[0] = "B"
    run.rewind("sender")
    client = client_of(lab)
    assert re.search(r'sent by <a [^>]*href="[^"]*id=run">run</a>', get(client, "/run", id=sent[0].id))
    assert sent[0].id in get(client, "/link", id="run", link="sender")
    url, fields = form_of(client, run, "What it sends is new")
    client.post(url, data=fields, auth=ANN)
    assert (run.state, [one.get() for one in sent]) == ("SUCCESS", ["A", "B"])


def test_access_rules_and_the_csrf_token_cover_bulk_actions(lab, runs):
    client = client_of(lab)
    _, fields = form_of(client, runs.failed, "Cancel")
    form = {"csrf": fields["csrf"], "do": "cancel matching", "rate": "0.001"}
    proposed = client.post("/ops/ckpt/bulk?state=FAILURE", data=form, auth=ANN).location.partition("?")[2]
    heads = lab.engine.store.backend.bulk.heads()[0]
    read_only, stranger = client_of(lab, actions=False), client_of(lab, authorize=lambda request: None)
    for other in (read_only, stranger):
        other.set_cookie("ckpt_csrf", fields["csrf"])
    for path in ("/bulk?state=FAILURE", f"/bulk/start?{proposed}", f"/bulk/stop?{proposed}"):
        for status, sender, changes in [
            (401, client, {"auth": None}),
            (400, client, {"headers": {"Host": "other.example"}}),
            (403, client, {"data": form | {"csrf": ""}}),
            (403, client, {"headers": {"Origin": "http://localhost:81"}}),
            (403, client, {"headers": {"Sec-Fetch-Site": "cross-site"}}),
            (403, read_only, {}),
            (403, stranger, {}),
        ]:
            assert sender.post(f"/ops/ckpt{path}", **{"data": form, "auth": ANN} | changes).status_code == status
    get(client, f"/bulk/start?{proposed}", 405)
    get(stranger, f"/bulk?{proposed}", 403)
    assert all('method="post"' not in get(read_only, page) for page in (f"/bulk?{proposed}", "/failures"))
    assert "<button name" not in get(read_only, "/")
    # Neither no filter nor a wrong one is all runs.
    for query in ("", "state=FAILED", "age=month", "kind=x", "tag=7", "prefix=none"):
        assert client.post(f"/ops/ckpt/bulk?{query}", data=form, auth=ANN).status_code == 400
    assert (lab.engine.store.backend.bulk.heads()[0], runs.failed.state) == (heads, "FAILURE")


@on_each_store
@pytest.mark.parametrize(("keys", "size", "hidden"), [("k" * 32, 1, "encrypted"), (None, 70_000, "too large to show")])
def test_encrypted_and_large_values_stay_hidden(lab, keys, size, hidden):
    lab.app.conf.ckpt_encryption_keys = keys

    @lab.task
    def echo(task, value):
        task.ckpt.step("read", lambda: value)
        return task.ckpt.effect("pay", lambda key: value)

    lab.start(echo.s("private" + os.urandom(size).hex()), echo.s())
    client = client_of(lab)
    pages = [get(client, "/link", id="run", link=name) for name in ("echo", "echo#2")]
    assert [page.count(f"({hidden})") for page in pages] == [4, 4]
    assert not any("private" in page for page in (*pages, get(client, "/run", id="run")))


def test_a_cause_is_redacted_before_it_is_masked_and_its_text_cannot_be_searched(lab, runs):
    lab.start(runs.pay.s("card 4242 of Ada", "fail"))
    client = client_of(lab, redact=lambda text: re.sub(r"card \d+ of \w+", "(card)", text))
    assert all("Ada" not in (page := get(client, path)) and "(card)" in page for path in ("/", "/failures"))
    get(client, "/", 400, error="Ada")


@on_each_store
def test_the_pages_of_a_large_run_read_no_more_as_it_grows_and_show_what_is_urgent(lab, shop, monkeypatch):
    loaded, shop.closed = [], {"last"}
    monkeypatch.setattr(details, "_RECENT_EVENTS", 50)
    for module in (details, queries):
        monkeypatch.setattr(module, "LARGE_RUN", 50)
    for form in (formats.LINK, formats.EVENT, formats.BOUNDARY):
        monkeypatch.setattr(form, "load", lambda row, load=form.load: loaded.append(row) or load(row))

    def reads(size):
        members = [*(shop.pay.si(str(number)) for number in range(size)), shop.pay.si("last").set(ckpt_name="last")]
        run, client = lab.start(group(members), run_id=str(size)), client_of(lab)
        loaded.clear()
        page = get(client, "/run", id=run.id)
        assert ("last is closed" in page, page.index(">last<") < page.index(">pay#2<")) == (True, True)
        assert "committed" in get(client, "/link", id=run.id, link="pay#2")
        preview_of(client, run, "Cancel")
        return len(loaded)

    assert reads(55) == reads(65)
