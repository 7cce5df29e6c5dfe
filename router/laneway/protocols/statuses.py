"""Gives each of the gateway's errors its HTTP status, and the body that most routes send."""

import math

import msgspec

from laneway.core import errors

_STATUSES: dict[type, tuple[int, str]] = {
    errors.InvalidRequest: (400, "invalid_request_error"),
    errors.Unauthenticated: (401, "authentication_error"),
    errors.Forbidden: (403, "permission_error"),
    errors.UnknownModel: (404, "invalid_request_error"),
    errors.NotFound: (404, "invalid_request_error"),
    errors.SlowReader: (408, "invalid_request_error"),
    errors.Conflict: (409, "invalid_request_error"),
    errors.UnsupportedEncoding: (415, "invalid_request_error"),
    errors.OverQuota: (429, "insufficient_quota"),
    errors.Overloaded: (429, "rate_limit_error"),
    errors.GatewayFull: (429, "rate_limit_error"),
    errors.GatewayError: (500, "server_error"),
    errors.BackendError: (502, "server_error"),
    errors.Unavailable: (503, "server_error"),
}


def status_and_headers(error: errors.GatewayError) -> tuple[int, dict[str, str]]:
    status = _status_and_type(error)[0]
    headers = {"www-authenticate": "Bearer"} if status == 401 else {}
    if status == 415:
        headers["accept-encoding"] = "identity"
    if isinstance(error, errors.Conflict | errors.OverQuota):
        headers["x-should-retry"] = "false"  # OpenAI's SDKs would retry these statuses.
    if error.retry_after_s is not None or status == 429:  # Codex gives up on a 429 without it.
        headers["retry-after"] = str(max(1, math.ceil(error.retry_after_s or 0)))
    return status, headers


def error_body(error: errors.GatewayError, field: str = "") -> bytes:
    """Describes an error as OpenAI does. `field` replaces its own."""
    fields = {"message": str(error), "type": _status_and_type(error)[1]}
    return msgspec.json.encode(
        {"error": fields | {"param": field or error.field or None, "code": error.code}}
    )


def _status_and_type(error: errors.GatewayError) -> tuple[int, str]:
    return next(_STATUSES[cls] for cls in type(error).__mro__ if cls in _STATUSES)
