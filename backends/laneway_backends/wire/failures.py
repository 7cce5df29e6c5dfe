"""Reads a backend's error, in any of the shapes in use, and decides whose fault it is."""

import contextlib
import re
import time
from collections.abc import Callable, Sequence
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

import msgspec

from laneway.adapter import (
    BackendError,
    BadReply,
    ContextTooLong,
    GatewayError,
    InvalidRequest,
    NoRoute,
    Overloaded,
    Unreachable,
)

MAX_RETRY_AFTER_S = 3600.0

_CALLERS_FAULT = frozenset({400, 413, 422})
_OVERLOADED = frozenset({429, 498, 529})  # The last two are Groq's and Anthropic's own.
_UNPAID = ("Your credit balance is too low", "You have reached your specified")  # Anthropic's.
# Most servers give no code for it.
_NO_MODEL = re.compile(r"The model `[^`]*` does not exist")
_TOO_LONG = re.compile(
    r"(maximum|model's|available) (context|model) (length|size)|reduce the length"
    r"|(prompt|input) is too long|input tokens exceed|exceeds? the context (window|length|limit)"
    r"|max_\w*tokens\W* is too large(?!.*whereas)"  # With that word, OpenAI means the reply alone.
    r"|input token count.* exceeds|maximum prompt length",
    re.IGNORECASE,
)
# Some providers answer 403 to a bad key. Their message may quote part of it.
_BAD_KEY = re.compile(
    r"(invalid|incorrect|missing|expired|revoked) (api[ _-]?)?(key\b|credential|authentication)"
    r"|(key|token) (is |was |has )?(been )?(not valid|invalid|expired|revoked|disabled|blocked)"
    r"|reported as leaked|not authenticated|authori[sz]ation failed"
    # AWS's may quote the request that it checked, with its session token.
    r"|security token included|signature we calculated|signature expired"
    r"|authentication failed|pass a valid api key",
    re.IGNORECASE,
)


class BadCredentials(BackendError):
    """It refused the gateway's key or token."""


class NotAllowed(BackendError):
    """It answered 403 to one use of a key that it knows."""


class StatusOverride(NamedTuple):
    """Gives a server's status another meaning than a fault, if its message has `words`."""

    status: int
    means: type[Overloaded | InvalidRequest | Unreachable | BadCredentials | NoRoute]
    #: A regular expression.
    words: str = ""


def http_failure(
    status: int, headers: dict[str, str], body: bytes, overrides: Sequence[StatusOverride] = ()
) -> GatewayError:
    try:
        error = _fields(msgspec.json.decode(body))
    except (ValueError, RecursionError):
        error = {"message": body.decode(errors="replace").strip()}
    if 300 <= status < 400:
        return BackendError(
            f"it redirects to {headers.get('location', 'nowhere')}; correct its url"
        )
    return _failure(status, error, _retry_after_s(headers), overrides)


def stream_failure(event: Any, overrides: Sequence[StatusOverride] = ()) -> GatewayError:
    """Builds the error for an event that came inside a reply whose status was 200."""
    error = _fields(event)
    statuses = (error.get(key) for key in ("status_code", "code"))
    status = next((s for s in statuses if isinstance(s, int) and 400 <= s < 600), None)
    if status is None:
        return BackendError("it reported an error", detail=str(error.get("message", "")))
    return _failure(status, error, None, overrides)


def _fields(body: Any) -> dict[str, Any]:
    if isinstance(body, list) and len(body) == 1:  # As Gemini sends it.
        body = body[0]
    if not isinstance(body, dict):
        return {"message": body}
    error = body.get("error") or body.get("detail") or {}
    return body | (error if isinstance(error, dict) else {"message": error})


def _failure(
    status: int,
    error: dict[str, Any],
    retry_after_s: float | None,
    overrides: Sequence[StatusOverride],
) -> GatewayError:
    detail, code = str(error.get("message") or error.get("Message") or ""), error.get("code")
    matching = (o.means for o in overrides if o.status == status and re.search(o.words, detail))
    means = next(matching, None)
    is_bad_key = status == 401 or (status == 403 and _BAD_KEY.search(detail[:2000]))
    if is_bad_key or means is BadCredentials:
        return BadCredentials(f"it refused the gateway's API key (status {status})")
    if status == 403:
        return NotAllowed("it does not allow this request (status 403)", detail=detail)
    # A provider's message about its limits names the operator's account, so it is left out.
    is_unpaid = "insufficient_quota" in (code, error.get("type")) or detail.startswith(_UNPAID)
    if status == 402 or is_unpaid:
        return BackendError(f"its account needs payment (status {status})")
    if status in _OVERLOADED or means is Overloaded:
        return Overloaded(
            f"it is overloaded or rate-limited (status {status})", retry_after_s=retry_after_s or 1
        )
    if means is Unreachable:
        return Unreachable("it has no such data-parallel rank")
    if code == "rate_limit_exceeded":  # Groq's 413, which no wait will cure.
        return Overloaded("the request is larger than the provider's limit on tokens per minute")
    if "failed_generation" in error:
        return BadReply("its model wrote a malformed tool call or JSON", detail=detail)
    if means is NoRoute:
        return NoRoute(f"it has no such model (status {status})", detail=detail)
    if status in _CALLERS_FAULT or means is InvalidRequest:
        field = error.get("param")
        is_too_long = code == ContextTooLong.code or _TOO_LONG.search(detail[:2000])
        return (ContextTooLong if is_too_long else InvalidRequest)(
            "the backend rejected the request",
            detail=detail,
            field=field if isinstance(field, str) else "",
        )
    if status == 404:
        field = "model" if error.get("param") == "model" or _NO_MODEL.search(detail[:2000]) else ""
        return NoRoute("it answered with status 404", detail=detail, field=field)
    return BackendError(f"it answered with status {status}", detail=detail)


def _retry_after_s(headers: dict[str, str]) -> float | None:
    given = headers.get("retry-after", "")
    forms: tuple[Callable[[], float], ...] = (
        lambda: float(headers.get("retry-after-ms", "")) / 1000,
        lambda: float(given),
        lambda: parsedate_to_datetime(given).timestamp() - time.time(),
    )
    for read in forms:
        with contextlib.suppress(ValueError, OverflowError):
            if (seconds := read()) > 0:
                return min(seconds, MAX_RETRY_AFTER_S)
    return None
