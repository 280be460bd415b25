"""`make bench`, or `make bench ARGS="links history"` for some parts."""

import argparse
import os
import platform
from contextlib import ExitStack
from importlib.metadata import version

from benchmarks import effects, footprint, groups, history, limits, pages, profile, reads, scale, speed
from benchmarks.field import Field

ON_THE_FIELD = {
    "links": speed.links_and_steps,
    "tasks": speed.tasks_and_members,
    "long": speed.long_work,
    "resume": speed.resuming,
    "load": speed.under_load,
    "profile": profile.report,
    "footprint": footprint.report,
}
# Each takes minutes, and starts servers of its own.
ON_REQUEST = {
    "groups": groups.main,
    "effects": effects.main,
    "history": history.main,
    "limits": limits.main,
    "pages": pages.main,
    "reads": reads.main,
    "scale": scale.main,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench")
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(ON_THE_FIELD | ON_REQUEST)}")
    parts = parser.parse_args().parts or list(ON_THE_FIELD)
    if unknown := set(parts) - ON_THE_FIELD.keys() - ON_REQUEST.keys():
        parser.error(f"no such part: {min(unknown)}")
    packages = ", ".join(f"{name} {version(name)}" for name in ("celery", "dbos", "absurd-sdk"))
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, {packages}")
    if wanted := [ON_THE_FIELD[part] for part in parts if part in ON_THE_FIELD]:
        with ExitStack() as stack:
            field = Field(stack)
            for part in wanted:
                part(field)
    for part in parts:
        if part in ON_REQUEST:
            ON_REQUEST[part]()


if __name__ == "__main__":
    main()
