"""`Section`, the base of every mapping in the configuration, with its value types and errors."""

import difflib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import SplitResult, urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import InitErrorDetails, PydanticCustomError

from laneway.core.hosts import is_loopback


def did_you_mean(word: str, valid: Iterable[str]) -> str:
    choices = sorted(valid)
    if nearest := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"choose from {', '.join(choices)}" if choices else "none is defined"


def problems_at(*problems: tuple[tuple[str | int, ...], str]) -> ValidationError:
    """An error for a validator to raise about keys below its own, so that each gets its line."""
    details = [
        InitErrorDetails(
            type=PydanticCustomError("setting", "{m}", {"m": text}), loc=at, input=None
        )
        for at, text in problems
    ]
    return ValidationError.from_exception_data("configuration", details)


def check_word(value: str) -> str:
    # These words become header values and metric labels.
    if not re.fullmatch(r"[A-Za-z0-9][\w.:/-]{0,62}", value, re.ASCII):
        raise ValueError(f"{value!r} is not a name; use up to 63 letters, digits and . _ - : /")
    return value


def check_variable(value: str) -> str:
    # The value is not repeated, since the usual mistake is to paste the key itself.
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*|[a-z_][a-z0-9_]*", value):
        raise ValueError("give the name of an environment variable, such as MY_KEY, not a key")
    return value


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


def as_lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def as_url_section(value: Any) -> Any:
    return {"url": value} if isinstance(value, str) else value


def plain_keys(given: Any) -> Any:
    """A key may be typed in any case, and with hyphens for underscores."""
    if not isinstance(given, dict):
        return given
    plain: dict[str, Any] = {}
    for key, value in given.items():
        if (name := str(key).strip().lower().replace("-", "_")) in plain:
            raise problems_at(((str(key),), f"the key {name!r} is set twice"))
        plain[name] = value
    return plain


def as_name_map(value: Any) -> Any:
    if isinstance(value, str) and ", " in value:
        raise ValueError("put a list in brackets, as in [a, b]")
    value = as_list(value)
    return {str(name): name for name in value} if isinstance(value, list) else value


def split_url(text: str) -> SplitResult:
    """Parses a URL, whose default scheme is `http`. No error repeats the URL or its password."""
    try:
        url = urlsplit(text.strip() if "://" in text else f"http://{text.strip()}")
        is_whole = url.hostname and url.hostname.encode("idna") and url.port != 0
    except ValueError:
        is_whole = False
    if is_whole and "$" not in str(url.hostname):
        return url
    if "${" in text or text.startswith("$"):
        raise ValueError("expected a URL; environment variables are not expanded")
    raise ValueError("expected a URL with a host and perhaps a port; percent-encode any password")


def plain_url(text: str) -> str:
    """Returns a URL with a scheme and no final slash."""
    url = split_url(text)
    if url.scheme not in ("http", "https") or url.username:
        raise ValueError("expected an address such as http://HOST:PORT")
    return url._replace(path=url.path.rstrip("/")).geturl()


def url_for_key(text: str, has_key: bool) -> str:
    """Returns `plain_url(text)`. A remote URL that is sent a key must state its scheme."""
    url = plain_url(text)
    if has_key and "://" not in text and not is_loopback(split_url(text).hostname or ""):
        raise ValueError(
            "begin it with https://, or with http:// if its key may cross the network in clear"
        )
    return url


Word = Annotated[str, AfterValidator(check_word)]
Tag = Annotated[Word, AfterValidator(str.lower)]
Tags = Annotated[tuple[Tag, ...], BeforeValidator(as_list)]
AnyOf = Annotated[frozenset[str], BeforeValidator(as_list)]
Variable = Annotated[str, AfterValidator(check_variable)]
File = Annotated[Path, AfterValidator(Path.expanduser)]
ModelNames = Annotated[
    dict[str, str], BeforeValidator(as_name_map, dict[str, str] | list[str] | str)
]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Section(BaseModel):
    """A mapping in the configuration file. An unknown key is an error that names the nearest."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, hide_input_in_errors=True
    )

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = plain_keys(given)
        valid = {str(field.validation_alias or name) for name, field in cls.model_fields.items()}
        if unknown := [str(key) for key in given if key not in valid]:
            raise problems_at(*(((k,), f"unknown key; {_hint(k, valid)}") for k in unknown))
        return given


def _hint(key: str, valid: Iterable[str]) -> str:
    # Inside braces, YAML ends the value 250,000 at its comma.
    return "write numbers without commas" if key.isdigit() else did_you_mean(key, valid)
