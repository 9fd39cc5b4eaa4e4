"""Prints a script's uncaught exception. Only a script that fails pays for compiling this."""

import os
import sys
from types import TracebackType

OURS = tuple(f"{os.path.dirname(__file__)}/{name}" for name in ("_errand_", "hermes_tools.py"))


def without_ours(entry: "TracebackType | None") -> "TracebackType | None":
    kept = []
    while entry:
        if not entry.tb_frame.f_code.co_filename.startswith(OURS):
            kept.append(entry)
        entry = entry.tb_next
    try:
        for entry, following in zip(kept, [*kept[1:], None]):
            entry.tb_next = following
    except AttributeError:  # Before Python 3.7, only the leading frames can go.
        pass
    return kept[0] if kept else None


def report(error: BaseException) -> None:
    seen = set()
    link: "BaseException | None" = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        link.__traceback__ = without_ours(link.__traceback__)
        link = link.__cause__ or link.__context__
    sys.excepthook(type(error), error, error.__traceback__)
