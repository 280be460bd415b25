"""Values as a person reads them."""

from datetime import datetime

from celery_ckpt.ops.views import LinkStatus


def printable(value: object) -> str:
    """Users' text with its control characters spelled out, so that it cannot drive a terminal or reorder a line."""
    if value is None:
        return "-"
    if isinstance(value, datetime):
        return value.strftime("%Y-%m-%dT%H:%M:%SZ")
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(value))


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.rstrip("\n").split("\n")))


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= size * (1 if size == 1 else 2):
            return f"{seconds / size:.{seconds < 10 * size:d}f} {unit}"
    return f"{max(seconds, 0) * 1000:.0f} ms"


def format_size(count: int) -> str:
    for unit, each in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= each:
            return f"{count / each:.1f} {unit}"
    return f"{count} B" if count else "-"


def duration_of(link: LinkStatus, now: datetime) -> str:
    """Of its last attempt."""
    return format_duration(((link.finished_at or now) - link.started_at).total_seconds() if link.started_at else None)


def progress_of(link: LinkStatus) -> str:
    if link.progress is None:
        return "-"
    return " of ".join(f"{figure:,}" for figure in link.progress if figure is not None)


def format_names(names: tuple[str, ...] | list[str], limit: int = 20) -> str:
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return (printable(", ".join(names[:limit])) or "nothing") + more


def by_urgency(links: tuple[LinkStatus, ...]) -> list[LinkStatus]:
    """For a run that is too large to show whole."""
    order = ("PARKED", "FAILURE", "IGNORED", "STARTED", "WAITING", "QUEUED", "SUCCESS", "PENDING")
    return sorted(links, key=lambda link: order.index(link.state))
