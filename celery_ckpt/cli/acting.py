"""The actions that repeat or discard work. Each shows its plan and asks."""

from functools import partial
from typing import Any

import click

from celery_ckpt.cli.actions import ActionOptions, act, action_options
from celery_ckpt.cli.common import command, import_symbol, json_value, stack
from celery_ckpt.cli.text import printable
from celery_ckpt.errors import InvalidChain
from celery_ckpt.ops.run import Run

_attempt = click.option("--attempt", type=int, help="Refuse if the link has had another attempt since this one.")
_on_link = stack(click.argument("run_id"), click.argument("link"), _attempt, action_options)


@command("rewind")
@_on_link
@click.option("--forget", nargs=2, multiple=True, metavar="LINK NAME", help="Do this effect or block again too.")
def rewind(app: Any, run_id: str, link: str, forget: tuple[tuple[str, str], ...], **how: Any) -> None:
    """Run a link and all after it again."""
    run, repeating = Run(run_id, app), f", and repeat {printable(list(forget))}," if forget else ""
    act(
        run,
        (f"rewind to {link!r}{repeating} in", "Rewound"),
        partial(run.rewind, link, forget=forget),
        ActionOptions(**how),
    )


@command("skip")
@_on_link
@click.option("--value", required=True, metavar="JSON", help="The result to commit for it.")
def skip(app: Any, run_id: str, link: str, value: str, **how: Any) -> None:
    """Commit a failed or parked link with a value given by hand."""
    run = Run(run_id, app)
    act(
        run,
        (f"commit {link!r} with {printable(value)} in", f"Skipped {link!r} in"),
        partial(run.skip, link, value=json_value(value)),
        ActionOptions(**how),
        link=link,
    )


@command("rerun")
@click.argument("run_id")
@click.argument("link", required=False)
@click.option("--all", "every", is_flag=True, help="Say that every unmatched member is new, or those that LINK added.")
@_attempt
@action_options
def rerun(app: Any, run_id: str, link: str | None, every: bool, **how: Any) -> None:
    """Let a link run that parked after a crash, or over a changed list."""
    if link is None and (not every or how["attempt"] is not None):
        raise click.UsageError("Name the link, or pass --all with no --attempt.")
    run, what = Run(run_id, app), "the unmatched members" if every else repr(link)
    verbs = (f"rerun {what} in", f"Rerunning {what} in")
    # With nothing shown and no link to go by, the run need not stand still.
    act(
        run,
        verbs,
        partial(run.rerun, link, all=every),
        ActionOptions(**how),
        asks=bool(link or not how["yes"]),
        link=link,
    )


@command("resolve")
@_on_link
@click.argument("effect")
@click.option("--happened/--not-happened", default=None, help="What its receiver says.")
@click.option("--value", metavar="JSON", help="Its result, if it happened.")
def resolve(
    app: Any, run_id: str, link: str, effect: str, happened: bool | None, value: str | None, **how: Any
) -> None:
    """Settle an effect that is in doubt."""
    if happened is None or happened == (value is None):
        raise click.UsageError("Pass --happened with --value, or --not-happened alone.")
    run = Run(run_id, app)
    action = partial(run.resolve, link, effect, happened=happened, value=... if value is None else json_value(value))
    verb = (
        f"count {effect!r} as done, with {printable(value)}, in" if happened else f"let {effect!r} be called again in"
    )
    act(run, (verb, "Resolved the effect in"), action, ActionOptions(**how), link=link)


@command("accept-inputs")
@_on_link
def accept_inputs(app: Any, run_id: str, link: str, **how: Any) -> None:
    """Keep a link's result although its inputs have changed."""
    run = Run(run_id, app)
    act(
        run,
        (f"accept the changed inputs of {link!r} in", "Accepted the inputs in"),
        partial(run.accept_inputs, link),
        ActionOptions(**how),
        link=link,
    )


@command("replan")
@click.argument("run_id")
@click.argument("plan", metavar="MODULE:NAME")
@action_options
def replan(app: Any, run_id: str, plan: str, **how: Any) -> None:
    """Adopt a new plan: a chain, or a function that takes the run id and returns one."""
    run, chain = Run(run_id, app), import_symbol(plan)
    if callable(chain) and not isinstance(chain, dict):
        if hasattr(chain, "apply_async"):
            raise InvalidChain("That is a task. Name a chain, or a function that returns one.")
        try:
            chain = chain(run_id)
        except Exception as error:
            raise InvalidChain(f"Called with the run id, {plan} raised {error!r}.") from None
    act(run, ("replan", "Replanned"), partial(run.replan, chain), ActionOptions(**how))
