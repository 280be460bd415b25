"""No form lifts a cancel that its page has not shown."""

import re

import pytest

from celery_ckpt import group
from celery_ckpt.dashboard import actions
from celery_ckpt.ops import operators
from tests.support.dashboard import ANN, client_of, form_of, get, press, preview_of


@pytest.mark.parametrize("is_checked_first", [True, False])
def test_a_childs_cancel_is_lifted_only_by_a_resume_whose_preview_has_named_it(
    lab, shop, monkeypatch, is_checked_first
):
    client, shop.closed = client_of(lab), {"A"}
    run = lab.start(shop.payout("A", run_id="A"), shop.report.s())
    url, fields = form_of(client, run, "Resume")
    shop.closed = set()
    shop.run("A").cancel(reason="fraud")
    with monkeypatch.context() as patch:
        if not is_checked_first:  # as if the cancel had come just after that look
            patch.setattr(operators, "child_cancels", lambda _: {})
        assert client.post(url, data=fields, auth=ANN).status_code == (409 if is_checked_first else 303)
    assert (shop.names("pay"), shop.run("A").state) == ("", "REVOKED")
    assert re.search("lifts the cancel of 1 child run.*fraud", preview_of(client, run, "Resume"), re.DOTALL)
    press(client, run, "Resume")
    assert run.get() == "A"


@pytest.mark.parametrize("cancel", ["a second one", "one just before the write"])
def test_a_skip_does_not(lab, shop, monkeypatch, cancel):
    def cancel_and_act(*arguments, action=actions._action):
        run.cancel()
        return action(*arguments)

    client, shop.closed = client_of(lab), {"A"}
    run = lab.start(group(shop.pay.si("A") | shop.pay.si("B"), shop.fetch.si("C")))
    if cancel == "a second one":
        run.cancel()
    url, fields = form_of(client, run, "Skip")
    if cancel == "a second one":
        run.rewind("fetch")
        run.cancel()
    else:
        monkeypatch.setattr(actions, "_action", cancel_and_act)
    response = client.post(url, data=fields | {"value": "1"}, auth=ANN)
    assert (response.status_code, "cancel by" in response.text, shop.names("pay")) == (409, True, "")


def test_a_resume_of_selected_runs_does_not(lab, shop):
    client, shop.closed = client_of(lab), set("AB")
    for name in "AB":
        shop.payout(name).apply_async(run_id=name)
    shop.run("A").cancel()
    page = get(client, "/")
    shop.run("B").cancel()
    form = {name: re.findall(f'name="{name}" value="([^"]*)"', page) for name in ("csrf", "run")}
    preview = get(client, client.post("/ops/ckpt/bulk", data=form | {"do": "resume selected"}, auth=ANN).location)
    assert re.search("cancel of 1 run.*>A<.*this lifts the cancel.*>B<.*cancel by", preview, re.DOTALL)
