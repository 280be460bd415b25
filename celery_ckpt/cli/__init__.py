"""Provides `celery -A app ckpt`. Every `celery` command imports this module, so each command loads on use."""

from importlib import import_module

import click

_MODULES = {
    "show": ("ls", "failures", "show", "history", "limits"),
    "control": ("resume", "cancel", "rewind", "skip", "rerun", "resolve", "accept-inputs", "replan", "undo", "redo"),
    "signal": ("signal", "approve", "reject"),
    "admin": ("check", "stats", "prune", "db", "export", "import"),
    "drill": ("drill",),
    "serve": ("serve", "metrics"),
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for names in _MODULES.values() for name in names]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for module, names in _MODULES.items():
            if cmd_name in names:
                found = vars(import_module(f"{__name__}.{module}")).values()
                return next(one for one in found if isinstance(one, click.Command) and one.name == cmd_name)
        return None


ckpt = _Commands("ckpt", help="Inspect and steer checkpointed runs.")
