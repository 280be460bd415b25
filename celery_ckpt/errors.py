"""Defines every error that celery_ckpt raises. Each says what happened and what to do next."""


class CheckpointError(Exception):
    """The base class of all errors here. `run_id` and `link` are set where they are known."""

    def __init__(self, message: str, *, run_id: str | None = None, link: str | None = None) -> None:
        where = [f"{label} {name!r}" for label, name in (("run", run_id), ("link", link)) if name]
        # The whole text is the one argument, so pickle and result backends rebuild it unchanged.
        super().__init__(f"{', '.join(where)}: {message}" if where else message)
        self.run_id = run_id
        self.link = link


class InvalidSetting(CheckpointError, ValueError):
    """A `ckpt_` setting or task option has a wrong name or value."""


class InvalidRunId(CheckpointError, ValueError):
    """A run id is not usable, or is missing where one is required."""


class InvalidChain(CheckpointError, ValueError):
    """A chain cannot be run as written. Nothing was stored or sent."""


class InvalidFilter(CheckpointError, ValueError):
    """An argument of `find_runs` or `count_runs` is not usable."""


class NotSupported(CheckpointError):
    """A run cannot honour the named feature."""


class UnknownRun(CheckpointError, LookupError):
    """The store holds no run with this id."""


class RunPruned(UnknownRun):
    """The run has ended and was removed. Its id stays taken."""


class InvalidExport(CheckpointError, ValueError):
    """A file of exported runs is damaged, cut off, or does not fit this store."""


class RunConflict(CheckpointError):
    """The run id is taken by a run with other tasks or arguments."""


class InvalidAction(CheckpointError):
    """The action cannot apply to the run as it stands."""


class RunParked(CheckpointError):
    """Going on would be a guess, so the run waits for a person."""


class RunStopped(CheckpointError):
    """A link raised `Ignore`."""


class RunBusy(CheckpointError):
    """Another run has the `exclusive` text, and `if_busy` is "raise". Nothing was stored. `holder` is that run's id."""

    holder: str | None = None


class RunUndone(CheckpointError):
    """The run has been reversed."""


class RunOverdue(CheckpointError):
    """The run had not ended by its deadline, and was cancelled."""


class LinkFailed(CheckpointError):
    """A link crashed too often, or failed with an exception that this process cannot rebuild."""


class InvalidBoundary(CheckpointError):
    """A call on `self.ckpt` breaks one of its rules."""


class WaitTimeout(CheckpointError):
    """The signal that `wait_for` awaited did not come in time."""


class UnstorableValue(CheckpointError):
    """A result or an argument cannot be serialized, or is too large."""


class UnreadableValue(CheckpointError):
    """This process cannot decode a stored value."""


class StoreUnavailable(CheckpointError):
    """The store did not answer, or refused a request. A write may or may not have happened."""


class StoreRefused(StoreUnavailable):
    """The store is up, and refuses a request until someone repairs it, as when it is full or a right is missing."""


class RunDamaged(CheckpointError):
    """A run's records are not as celery_ckpt wrote them."""
