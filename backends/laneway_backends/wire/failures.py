"""Reads a backend's error, in any of the shapes in use, and decides whose fault it is."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from laneway.adapter import BackendError, BadReply, ContextTooLong, InvalidRequest, Overloaded

_CALLERS_FAULT = frozenset({400, 413, 422})
_OVERLOADED = frozenset({429, 498})  # 498 is Groq's flex tier without capacity.
# Most servers give no code for it.
_TOO_LONG = re.compile(
    r"(maximum|model's|available) (context|model) (length|size)|reduce the length"
    r"|(prompt|input) is too long|input tokens exceed|exceeds? the context (window|length|limit)",
    re.IGNORECASE,
)


class StatusOverride(NamedTuple):
    """Gives a server's status another meaning than a fault, if its message has `words`."""

    status: int
    means: type[Overloaded] | type[InvalidRequest]
    #: A regular expression.
    words: str = ""


def http_failure(
    status: int, headers: dict[str, str], body: bytes, overrides: Sequence[StatusOverride] = ()
) -> Exception:
    try:
        error = _fields(msgspec.json.decode(body))
    except (ValueError, RecursionError):
        error = {"message": body.decode(errors="replace").strip()}
    return _failure(status, error, _retry_after_s(headers), overrides)


def stream_failure(event: Any, overrides: Sequence[StatusOverride] = ()) -> Exception:
    """Builds the error for an event that came inside a reply whose status was 200."""
    error = _fields(event)
    statuses = (error.get(key) for key in ("status_code", "code"))
    status = next((s for s in statuses if isinstance(s, int) and 400 <= s < 600), None)
    if status is None:
        return BackendError("it reported an error", detail=str(error.get("message", "")))
    return _failure(status, error, None, overrides)


def _fields(body: Any) -> dict[str, Any]:
    if not isinstance(body, dict):
        return {"message": body}
    error = body.get("error") or body.get("detail") or {}
    return body | (error if isinstance(error, dict) else {"message": error})


def _failure(
    status: int,
    error: dict[str, Any],
    retry_after_s: float | None,
    overrides: Sequence[StatusOverride],
) -> Exception:
    detail, code = str(error.get("message") or ""), error.get("code")
    matching = (o.means for o in overrides if o.status == status and re.search(o.words, detail))
    means = next(matching, None)
    if status == 401:  # The message may quote part of the key.
        return BackendError("it refused the gateway's API key (status 401)")
    if status == 403:
        cause = "it refused the gateway's API key, or this use of it (status 403)"
        return BackendError(cause, detail=detail)
    # A provider's message about its limits names the operator's account, so it is left out.
    if status == 402:
        return BackendError("its account needs payment (status 402)")
    if status in _OVERLOADED or means is Overloaded:
        return Overloaded(f"it has no room (status {status})", retry_after_s=retry_after_s or 1)
    if code == "rate_limit_exceeded":  # Groq's 413, which no wait will cure.
        return Overloaded("the request is larger than its limit of tokens a minute")
    if "failed_generation" in error:
        return BadReply("its model wrote a malformed tool call or JSON", detail=detail)
    if status in _CALLERS_FAULT or means is InvalidRequest:
        field = error.get("param")
        is_too_long = code == ContextTooLong.code or _TOO_LONG.search(detail)
        return (ContextTooLong if is_too_long else InvalidRequest)(
            "the backend rejected the request",
            detail=detail,
            field=field if isinstance(field, str) else "",
        )
    return BackendError(f"it answered with status {status}", detail=detail)


def _retry_after_s(headers: dict[str, str]) -> float | None:
    try:
        seconds = float(headers.get("retry-after", ""))
    except ValueError:
        return None
    return min(seconds, 86_400) if math.isfinite(seconds) and seconds > 0 else None
