"""Defines `Databases`, which reaches the app's databases by the names in `ckpt_databases`."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import cast

import sqlalchemy as sa
from kombu.utils.imports import symbol_by_name
from typing_extensions import override

from celery_ckpt.appdb import heap
from celery_ckpt.appdb.alchemy import AlchemyDatabase, label_of
from celery_ckpt.appdb.alchemy_pending import AlchemyPendingTable, alchemy_transaction
from celery_ckpt.appdb.lookup import open_database
from celery_ckpt.errors import InvalidSetting
from celery_ckpt.model.boundaries import AppDatabase
from celery_ckpt.model.pending import AppDatabases, AppTransaction, PendingTable
from celery_ckpt.settings import Settings, suggestion

# What a block's label starts with, if it is not a URL.
_NAME, _ALIAS = "name:", "django:"


class Databases(AppDatabases):
    """The named databases of one app, and any other that a block uses."""

    def __init__(self, settings: Settings, import_module: Callable[[str], object]) -> None:
        self._settings = settings
        self._import_module = import_module

    @override
    def open(self, using: object) -> AppDatabase:
        if isinstance(using, str) and using in self._named:
            using = self._named[using]
        elif isinstance(using, str) and not _is_alias(using):
            raise self._unknown(using)
        database = self._open(using)
        if isinstance(database, AlchemyDatabase):
            # Unlike a URL, a name leads to the database from every host, and after it has moved.
            names = [name for name, engine in self._engines.items() if engine is database.engine]
            database.label = _NAME + names[0] if names else database.label
        return database

    @override
    def find(self, label: str) -> list[AppDatabase]:
        return self._find(label, heap.find_engines)

    @override
    def erase_records(self, label: str, keys: Sequence[str]) -> None:
        for database in self._find(label, heap.recent_engines):
            database.delete(keys)

    @override
    def pending_tables(self) -> list[PendingTable]:
        return [table for table in self._tables.values() if not table.is_in_memory()]

    @override
    def transaction_of(self, within: object) -> AppTransaction:
        # A block's `connection` on Django has its alias.
        if not isinstance(name := getattr(within, "alias", within), str):
            return alchemy_transaction(within, [t for t in self._tables.values() if isinstance(t, AlchemyPendingTable)])
        if isinstance(alias := self._named.get(name, name), str):
            for named, using in self._named.items():
                if using == alias:
                    from celery_ckpt.appdb.django_pending import DjangoPendingTable, DjangoTransaction

                    return DjangoTransaction(cast(DjangoPendingTable, self._tables[named]))
            raise InvalidSetting(
                f"`within` needs a named database, and ckpt_databases has no Django alias {alias!r}. "
                f"Set ckpt_databases = {{'books': {alias!r}}}, for the workers too."
            )
        raise InvalidSetting(f"{name!r} is an engine, which has no one transaction. Pass a session or a connection.")

    def _find(self, label: str, search: Callable[[str], list[sa.Engine]]) -> list[AppDatabase]:
        if label.startswith(_ALIAS):
            return [self._open(label.removeprefix(_ALIAS))]
        if label.startswith(_NAME):
            if (name := label.removeprefix(_NAME)) not in self._named:
                raise self._unknown(name)
            return [self._open(self._named[name])]
        named = [engine for engine in self._engines.values() if label_of(engine) == label]
        # A label that ends in # may be that of another engine too, with another table.
        return [self._open(engine) for engine in (named if named and not label.endswith("#") else search(label))]

    @cached_property
    def _named(self) -> Mapping[str, object]:
        """Each name's engine, sessionmaker or alias. They are imported late, since their modules may import the app."""
        return {name: self._resolve(name, given) for name, given in self._settings.databases.items()}

    @cached_property
    def _engines(self) -> Mapping[str, sa.Engine]:
        opened = {name: self._open(using) for name, using in self._named.items()}
        return {name: database.engine for name, database in opened.items() if isinstance(database, AlchemyDatabase)}

    @cached_property
    def _tables(self) -> Mapping[str, PendingTable]:
        return {name: self._table(name) for name in self._named}

    def _table(self, name: str) -> PendingTable:
        if name in self._engines:
            return AlchemyPendingTable(name, self._engines[name], create=self._settings.auto_migrate)
        from celery_ckpt.appdb.django_pending import DjangoPendingTable

        return DjangoPendingTable(name, str(self._named[name]))

    def _resolve(self, name: str, given: object) -> object:
        try:
            if isinstance(given, str) and not _is_alias(given):
                if not {":", "."} & set(given):
                    raise InvalidSetting(f"{given!r} is no Django alias, and no path such as 'shop.db:engine'.")
                given = symbol_by_name(given, imp=self._import_module)
            self._open(given)
        except (InvalidSetting, ImportError, AttributeError, ValueError) as error:
            raise InvalidSetting(f"Bad value for {name!r} in ckpt_databases: {error}") from None
        return given

    def _open(self, using: object) -> AppDatabase:
        return open_database(using, self._settings.lease, create=self._settings.auto_migrate)

    def _unknown(self, name: str) -> InvalidSetting:
        advice = suggestion(name, self._named) if self._named else "Name it there."
        return InvalidSetting(f"ckpt_databases has no database {name!r}, and it is no Django alias. {advice}")


def _is_alias(name: str) -> bool:
    conf = sys.modules.get("django.conf")
    return conf is not None and conf.settings.configured and name in conf.settings.DATABASES
