from celery_ckpt import group
from tests.support.dashboard import client_of, get, press, preview_of


def test_tolerated_members_are_run_again_and_a_run_is_undone_and_redone(lab, shop):
    client, shop.closed = client_of(lab), {"B"}
    payouts = group(shop.payout(name, run_id=name, exclusive="<b>") for name in "AB")
    run = lab.start(payouts.set(ckpt_tolerate=1))
    assert ("tolerated" in get(client, "/run", id="run"), "&lt;b&gt;" in get(client, "/run", id="B")) == (True, True)
    shop.closed = set()
    press(client, run, "Run the tolerated members again")
    assert run.get() == ["A", "B"]
    assert "stays done" in preview_of(client, run, "Undo")
    press(client, run, "Undo")
    assert (run.state, sorted(shop.names("reverse"))) == ("UNDONE", ["A", "B"])
    assert "Reverses" in get(client, "/link", id="A", link="/undo/post")
    press(client, run, "Redo")
    assert (run.get(), sorted(shop.names("post")), shop.names("pay")) == (["A", "B"], list("AABB"), "AB")
