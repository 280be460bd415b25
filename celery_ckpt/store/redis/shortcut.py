"""Implements the fast path on Redis, with one script call for each read or write."""

from contextlib import suppress

from typing_extensions import override

from celery_ckpt.errors import StoreUnavailable
from celery_ckpt.model.commands import INLINE_LIMIT
from celery_ckpt.store.backend import Shortcut
from celery_ckpt.store.draft import RUN, Draft, Sight
from celery_ckpt.store.redis import layout
from celery_ckpt.store.redis.layout import Keys
from celery_ckpt.store.redis.server import Server
from celery_ckpt.store.redis.view import RedisRunView


class RedisShortcut(Shortcut):
    """The fast path's calls on Redis. A record's version is its field as it is stored."""

    def __init__(self, server: Server, keys: Keys) -> None:
        self._server = server
        self._keys = keys

    @override
    def glance(self, run_id: str, link: str, ahead: int) -> Sight | None:
        try:
            now, (record, *links) = self._server.timed("glance", [self._keys.run(run_id)], [link, ahead, INLINE_LIMIT])
        except StoreUnavailable:
            return None
        if record is None:
            return None
        sight = Sight(layout.load_run(record), {}, {}, {RUN: record}, now)
        for stored_name, plan, state, call, result in links:
            name = stored_name.decode()
            sight.links[name], sight.versions[name] = layout.load_link(name, plan, state)[1], state
            if call is not None:
                sight.values[name, "call"] = call or None
            if result is not None:
                sight.values[sight.links[name].plan.after[0], "result"] = result or None
        return sight

    @override
    def apply(self, draft: Draft) -> float | None:
        sight, key = draft.sight, self._keys.run(draft.record.id)
        view = RedisRunView(self._server, self._keys, draft.record.id, write=False)
        view.record = sight.record
        for name, link in draft.saved.items():
            view.save_link(sight.links[name], link)
        view.add_values(draft.added)
        view.save_boundaries(draft.kept)
        if draft.record is not sight.record:
            view.save_run(draft.record)
        for revision, event, token in draft.logged:
            view.log(event, token, revision)
        for name, amount in draft.counted:
            view.count(name, amount)
        fields = {RUN: layout.RUN} | {name: layout.state_field(name) for name in draft.saved}
        view.write.guards = {(key, field): sight.versions[name] for name, field in fields.items()}
        with suppress(StoreUnavailable):
            if (now := self._server.write_at(draft.now(), view.write)) is not None:
                sight.versions |= {name: data for name, field in fields.items() if (data := view.stored(field))}
                return now
        return None
