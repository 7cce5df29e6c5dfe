"""The extra HTTP headers of a backend. No message repeats a value, since many are secrets."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator

from laneway.core.section import Section, Variable, problems_at

MAX_HEADERS, MAX_VALUE_CHARS = 32, 8192

_NAME = re.compile(r"[a-z0-9!#$%&'*+.^_`|~-]{1,128}")
# These say how a message is framed or where it goes.
_SET_BY_GATEWAY = frozenset(
    {"host", "content-length", "content-type", "content-encoding", "accept-encoding"}
    | {"transfer-encoding", "connection", "upgrade", "expect", "te", "traceparent"}
)


class FromEnvironment(Section):
    """A header's value that is kept in an environment variable."""

    env: Variable


def _checked(given: Any) -> Any:
    if not isinstance(given, dict):
        return given
    if len(given) > MAX_HEADERS:
        raise ValueError(f"a backend may have at most {MAX_HEADERS} headers")
    headers: dict[str, str | FromEnvironment] = {}
    for key, value in given.items():
        if not _NAME.fullmatch(name := str(key).strip().lower()):
            raise ValueError("write each header as `NAME: VALUE`, with no space in its name")
        if name in _SET_BY_GATEWAY:
            raise problems_at(((name,), "the gateway sets this header itself"))
        if name in headers:
            raise problems_at(((name,), "this header is set twice"))
        try:
            headers[name] = _value(value)
        except ValueError as error:
            advice = "expected text, or `{env: NAME}` with the name of an environment variable"
            raise problems_at(((name,), str(error) if isinstance(value, str) else advice)) from None
    return headers


def _value(given: Any) -> str | FromEnvironment:
    if not isinstance(given, str | int | float):
        return FromEnvironment.model_validate(given)
    text = str(given).lower() if isinstance(given, bool) else str(given).strip()
    if "${" in text:
        raise ValueError("environment variables are not expanded; write `{env: NAME}`")
    if not (text.isascii() and text.isprintable() and len(text) <= MAX_VALUE_CHARS):
        raise ValueError(f"a value is one line of at most {MAX_VALUE_CHARS:,} ASCII characters")
    return text


Headers = Annotated[
    dict[str, str | FromEnvironment],
    BeforeValidator(_checked, dict[str, str | int | float | bool | FromEnvironment]),
]
