"""Every way in which a request can fail. Each server maps these to its statuses in one table."""

import re
from typing import ClassVar

# gRPC carries an error in its trailers, twice and percent-encoded. Past 8 KiB of trailers, clients
# start to report RESOURCE_EXHAUSTED in place of the real code.
MAX_MESSAGE_BYTES = 1000
HIDDEN = "[hidden]"
# URLs, addresses, private host names, usual paths, and what may be a key or an account.
_PRIVATE = (
    r"\b\w+://\S+|\b\d{1,3}(\.\d{1,3}){3}(:\d+)?|\[[\da-f]*:[\da-f]*:[\da-f:]+\](:\d+)?"
    r"|\bf[cde][\da-f]{2}:[\da-f:]+|\b[\w.-]+\.(svc|local|internal|lan)\b[\w.:]*"
    r"|(?<![\w/])/(srv|home|root|usr|opt|mnt|data|models?|var|tmp|app|etc)(/[\w.-]+)+"
    r"|\b(sk|gsk|csk|org|proj)[-_][\w*.-]{6,}"
)
# And what may be a host, a path or a token, but in an error about a request is likelier a field.
_DOUBTFUL = (
    r"\b[a-z][\w.-]*:\d{2,5}\b|'[\w-]+(\.[\w-]+)+'|(?<![\w/])/(?!v\d)[\w.-]+(/[\w.-]+)+"
    r"|\b(?=[a-z]*\d)\w{24,}"
)
_SURELY_INTERNAL = re.compile(_PRIVATE, re.IGNORECASE | re.ASCII)
_MAYBE_INTERNAL = re.compile(f"{_PRIVATE}|{_DOUBTFUL}", re.IGNORECASE | re.ASCII)


def shorten(text: str, limit_bytes: int) -> str:
    encoded = text[: limit_bytes + 1].encode(errors="replace")
    if len(encoded) <= limit_bytes:
        return encoded.decode()
    return encoded[: limit_bytes - 3].decode(errors="ignore") + "..."


def quote(text: str) -> str:
    """Shortens and quotes a caller's text, so that an error message can repeat it."""
    return repr(shorten(text, 80))


class SetupError(Exception):
    """The gateway cannot start as configured. The message is shown with no traceback."""


class GatewayError(Exception):
    """The base of every error that a request can end with.

    `cause` is the gateway's own description. `detail` is the backend's message, which may repeat
    part of a prompt, so it goes to the caller and never to a log. `field` names the request field
    at fault.
    """

    code: ClassVar[str] = "internal"
    outcome: ClassVar[str] = "failed"
    #: Whether the message may hold internal addresses or paths, which are hidden from callers.
    _is_masked: ClassVar[bool] = False

    def __init__(
        self, cause: str, *, detail: str = "", field: str = "", retry_after_s: float | None = None
    ) -> None:
        super().__init__(cause)
        self.cause = cause
        self.detail = detail
        self.field = field and shorten(field, 100)
        self.retry_after_s = retry_after_s

    @property
    def safe_cause(self) -> str:
        """The cause for logs. Only the code is given if the cause could quote the caller's text."""
        return self.cause

    def __str__(self) -> str:
        detail = _SURELY_INTERNAL.sub(HIDDEN, shorten(self.detail, MAX_MESSAGE_BYTES))
        text = shorten(f"{self.cause}: {detail}" if detail else self.cause, MAX_MESSAGE_BYTES)
        return (
            shorten(_MAYBE_INTERNAL.sub(HIDDEN, text), MAX_MESSAGE_BYTES)
            if self._is_masked
            else text
        )


class InternalError(GatewayError):
    """A bug in the gateway. The exception that caused it goes to the log."""

    def __init__(self, request_id: str) -> None:
        super().__init__(f"internal error; see request {request_id} in the log")


class InvalidRequest(GatewayError):
    """The request is at fault, so it does not count against any backend's health."""

    code = "invalid_request"
    outcome = "invalid"

    @property
    def safe_cause(self) -> str:
        is_own = self.detail or isinstance(self, ContextTooLong | TooLarge | Unauthenticated)
        return self.cause if is_own else self.code.replace("_", " ")


class TooLarge(InvalidRequest):
    """The request is larger than a limit allows, so waiting would not help."""


class MessageTooLarge(InvalidRequest):
    """A gRPC message is over the limit, which gRPC reports as an exhausted resource."""


class BadFraming(InvalidRequest):
    """The caller has broken gRPC's protocol, which gRPC reports as an internal error."""


class Unsupported(InvalidRequest):
    """No backend that the request may use supports all of its features."""

    code = "unsupported"


class UnsupportedEncoding(InvalidRequest):
    """The request's body is compressed."""

    code = "unsupported_encoding"


class ContextTooLong(InvalidRequest):
    """The prompt, or with it `max_tokens`, does not fit the model's context."""

    code = "context_length_exceeded"
    #: The gateway sets these, from its own estimates.
    prompt_tokens = context_tokens = 0


class UnknownModel(InvalidRequest):
    code = "model_not_found"


class NotFound(InvalidRequest):
    """The tenant has no such job, file or response."""

    code = "not_found"


class PreviousResponseNotFound(InvalidRequest):
    """The tenant has no stored response with the request's `previous_response_id`."""

    code = "previous_response_not_found"

    def __init__(self, cause: str) -> None:
        super().__init__(cause, field="previous_response_id")


class UnknownRoute(NotFound):
    code = "unknown_url"


class Conflict(InvalidRequest):
    """The job is not in a state that allows this."""

    code = "conflict"


class Unauthenticated(InvalidRequest):
    code = "invalid_api_key"


class Forbidden(GatewayError):
    """The operator's policy allows no backend for the request."""

    code = "forbidden_by_policy"
    outcome = "refused"


class Overloaded(GatewayError):
    """A queue is full or a budget is spent; the same request can succeed later."""

    code = "overloaded"
    outcome = "refused"


class OverBudget(Overloaded):
    """The tenant has used up its own limits. This does not count as a missed latency target."""

    code = "rate_limit_exceeded"


class GatewayFull(GatewayError):
    """The gateway, or the tenant's share of it, has no free slots or memory."""

    code = "overloaded"
    outcome = "refused"

    def __init__(self, cause: str, retry_after_s: float = 2) -> None:
        super().__init__(cause, retry_after_s=retry_after_s)


class Saturated(GatewayFull):
    """The gateway has no CPU time for the request."""

    def __init__(self, cause: str = "the gateway's processor is saturated") -> None:
        super().__init__(cause)


class OverQuota(GatewayError):
    """The tenant has reached its storage quota. Waiting will not help."""

    code = "insufficient_quota"
    outcome = "refused"


class Unavailable(GatewayError):
    """Every backend that the request may use is down, or the gateway is stopping."""

    code = "unavailable"
    _is_masked = True


class StorageError(Unavailable):
    """The database cannot be read or written. The cause goes only to the log."""

    def __str__(self) -> str:
        return "storage failed; the gateway's log has the cause"


class BackendError(GatewayError):
    """The backend is at fault, so the request may be retried on another."""

    code = "backend_failed"
    _is_masked = True


class Unreachable(BackendError):
    """The request never reached the backend, so it cannot have caused the failure."""


class NoRoute(BackendError):
    """The backend has no such route or model, which most servers say with a 404."""


class BadReply(BackendError):
    """This one reply went wrong, which says nothing about the backend's health."""


class RunawayReply(BadReply):
    """The reply grew far past its limit of tokens or bytes. The request is not retried."""


class SlowReader(GatewayError):
    """The caller has stopped reading its stream."""

    code = "slow_reader"
    outcome = "cancelled"
