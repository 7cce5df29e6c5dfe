"""Counts the Python calls that Laneway's own code makes, which no load on the machine changes."""

import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import laneway
import laneway_backends

_ROOTS = tuple(f"{Path(each.__file__).parent}/" for each in (laneway, laneway_backends))
_CLIENT = f"{_ROOTS[0]}client/"


def _is_the_gateways(frame):
    name = frame.f_code.co_filename if frame else ""
    return name.startswith(_ROOTS) and not name.startswith(_CLIENT)


@contextmanager
def counted_calls():
    """Yields a count, by code object, of the calls to the gateway's functions and from them."""
    calls = Counter()

    def note(frame, event, _):
        if event == "call" and (_is_the_gateways(frame) or _is_the_gateways(frame.f_back)):
            calls[frame.f_code] += 1

    sys.setprofile(note)
    try:
        yield calls
    finally:
        sys.setprofile(None)


def files_entered(calls):
    return {code.co_filename for code in calls if code.co_filename.startswith(_ROOTS)}


def listing(calls):
    """Returns a line for each function, for a failed assertion to show."""
    lines = (
        f"{Path(code.co_filename).parent.name}/{Path(code.co_filename).name} {code.co_qualname} {n}"
        for code, n in calls.items()
    )
    return "\n".join(sorted(lines))
