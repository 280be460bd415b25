"""Holds the indexes behind the dashboard's pages against the records that they follow from."""

from celery_ckpt.model.boundaries import OTHER_KINDS, WRITES
from celery_ckpt.model.graph import tasks_of
from celery_ckpt.model.states import LINK_LISTINGS, RUN_STATES

ALL = 100_000


def assert_indexes_agree(store, run_id):
    whole = store.read_whole(run_id)
    links, kinds = tasks_of(whole.links), {one.key: one.kind for one in whole.boundaries}
    listing = {link.name: "TOLERATED" if link.is_tolerated else link.state for link in links}
    listed = store.page_of_links(run_id, LINK_LISTINGS, "", 0, ALL).links
    assert [link.name for link in listed] == sorted(listing, key=lambda name: LINK_LISTINGS.index(listing[name]))
    for writes, wanted in ((True, WRITES), (False, OTHER_KINDS)):
        found = store.page_of_boundaries(run_id, None, 0, ALL, writes=writes, max_size=ALL)
        assert sorted(one.key for one in found) == sorted(key for key, kind in kinds.items() if kind in wanted)
    for link in links[-2:]:
        assert store.page_of_events(run_id, link.name, 0, ALL)[::-1] == [e for e in whole.events if e.link == link.name]
    for stop, expected in (
        ("failed", {name for name, state in listing.items() if state == "FAILURE"}),
        ("awaiting", {link.name for link in links if kinds.get((link.name, link.awaits)) == "wait"}),
    ):
        assert {
            one.link for one in store.backend.stopped_links(stop, RUN_STATES, None) if one.run == run_id
        } == expected
