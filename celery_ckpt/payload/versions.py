"""Brings a stored value up to the version that the code expects."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from celery_ckpt.errors import UnreadableValue
from celery_ckpt.model.records import Link
from celery_ckpt.payload.envelope import Header, header_of
from celery_ckpt.payload.fields import Fields, changed_field, find_mismatch
from celery_ckpt.settings import TaskOptions

Migrations = Mapping[int, Callable[[Any], Any]]


@dataclass(frozen=True)
class Schema:
    """The version and migrations of a step's value, or of a loop's state."""

    version: int
    migrations: Migrations

    def upgrade(self, value: Any, stored: bytes, name: str) -> Any:
        """Migrate a decoded value from the version in its stored header."""
        return migrate(value, header_of(stored).get("version", 1), self.version, self.migrations, repr(name))


@dataclass(frozen=True)
class KnownTask:
    """What this process's code says about a task."""

    options: TaskOptions
    fields: Fields  # of the pydantic models that it returns


# None for a task that this process does not have.
Catalog = Callable[[str], KnownTask | None]


def result_metadata(catalog: Catalog, task: str, link: Link, now: float) -> Header:
    """Return the header fields that tell a result's readers which task, attempt and version made it."""
    known = catalog(task)
    if known is None:
        return {}
    metadata = {"task": task, "link": link.name, "attempt": link.attempts, "at": now, "version": known.options.version}
    return metadata | {name: value for name, value in (("ttl", known.options.ttl), ("fields", known.fields)) if value}


def upgrade_result(catalog: Catalog, value: Any, header: Header) -> Any:
    """Migrate a link's result to its task's version. Refuse one whose model has changed with no new version."""
    task, known = header["task"], catalog(header["task"])
    if known is None:
        return value
    found, options = header["version"], known.options
    if found == options.version and (change := changed_field(header.get("fields", {}), known.fields)):
        raise UnreadableValue(
            f"the model that {task} returns has changed since this result was stored: {change}. "
            "Raise its ckpt_version, and add a function to its ckpt_migrations."
        )

    def one(item: Any) -> Any:
        item = migrate(item, found, options.version, options.migrations, task)
        if found != options.version and (change := find_mismatch(item, known.fields)):
            raise UnreadableValue(
                f"what the migrations of {task} make of it does not fit its model: {change}. Add one."
            )
        return item

    return [one(item) for item in value] if header.get("each") else one(value)


def migrate(value: Any, found: int, wanted: int, migrations: Migrations, owner: str) -> Any:
    """Apply each migration from the version `found` up to `wanted`.

    Raise `UnreadableValue` if one is missing or fails.
    """
    if found > wanted:
        raise UnreadableValue(f"it has version {found}, and {owner} here knows only up to {wanted}. Deploy newer code.")
    for version in range(found, wanted):
        if version not in migrations:
            raise UnreadableValue(f"it has version {found}, and {owner} has no migration from {version}. Add one.")
        try:
            value, before = migrations[version](value), value
        except Exception as error:
            raise UnreadableValue(
                f"the migration of {owner} from version {version} raised {error!r}. Fix it."
            ) from error
        if value is None and before is not None:
            raise UnreadableValue(f"the migration of {owner} from version {version} returned None. Return the value.")
    return value
