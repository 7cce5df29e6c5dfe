"""Text that is fit for a terminal."""

import re

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def strip_controls(text: str) -> str:
    """Removes control characters but tab and newline, so that text cannot drive the terminal."""
    return _CONTROL_CHARACTERS.sub("", text)


def one_line(text: str) -> str:
    return " ".join(strip_controls(text).split())


def duration(seconds: float) -> str:
    minutes, hours = seconds / 60, seconds / 3600
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{minutes:.0f} min" if minutes < 100 else f"{hours:.1f} h"
