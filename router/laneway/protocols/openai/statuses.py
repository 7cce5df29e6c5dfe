"""The one place where the gateway's errors become HTTP statuses and OpenAI error bodies."""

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
    errors.OverQuota: (429, "insufficient_quota"),
    errors.Overloaded: (429, "rate_limit_error"),
    errors.GatewayError: (500, "server_error"),
    errors.BackendError: (502, "server_error"),
    errors.Unavailable: (503, "server_error"),
}


def error_body(message: str, kind: str, code: str, field: str = "") -> bytes:
    error = {"message": message, "type": kind, "param": field or None, "code": code}
    return msgspec.json.encode({"error": error})


def describe_error(error: errors.GatewayError) -> tuple[int, dict[str, str], bytes]:
    """Returns an error's HTTP status, headers and body."""
    status, kind = next(_STATUSES[cls] for cls in type(error).__mro__ if cls in _STATUSES)
    headers = {"www-authenticate": "Bearer"} if status == 401 else {}
    if isinstance(error, errors.Conflict | errors.OverQuota):
        headers["x-should-retry"] = "false"  # OpenAI's SDKs would retry these statuses.
    if error.retry_after_s is not None:
        headers["retry-after"] = str(max(1, math.ceil(error.retry_after_s)))
    return status, headers, error_body(str(error), kind, error.code, error.field)
