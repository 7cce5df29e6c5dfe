"""The gateway's errors in the shape and the words of the Messages API."""

from laneway.core.errors import ContextTooLong, GatewayError
from laneway.protocols.anthropic.requests import FIELD_NAMES
from laneway.protocols.statuses import status_and_headers
from laneway.protocols.writer import Json, encode

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    502: "api_error",
    503: "overloaded_error",
}


def error_fields(error: GatewayError, status: int = 0) -> Json:
    """Describes an error. Its type follows `status`, which is the error's own if left out."""
    message, field = str(error), FIELD_NAMES.get(error.field, error.field)
    if isinstance(error, ContextTooLong):  # On these very words, Claude Code compacts.
        sizes = f"{error.prompt_tokens} tokens > {error.context_tokens} maximum"
        message = f"prompt is too long: {sizes}"
    elif field not in message:
        message = f"{field}: {message}"
    kind = _TYPES.get(status or status_and_headers(error)[0], "invalid_request_error")
    return {"error": {"type": kind, "message": message}}


def error_body(error: GatewayError, status: int) -> bytes:
    return encode({"type": "error"} | error_fields(error, status))
