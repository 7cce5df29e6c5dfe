"""The policy for going on to a request's next model. It does no I/O."""

from laneway.core.errors import (
    BackendError,
    ContextTooLong,
    Forbidden,
    GatewayError,
    InvalidRequest,
    OverBudget,
    Overloaded,
    Unavailable,
)

_OF_THE_MODEL = BackendError, Overloaded, Unavailable, ContextTooLong


class FallbackPolicy:
    """Tries each model in turn without waiting for any. If none can answer now, the request waits
    for the first that was down or over its limits, as it would with no fallback."""

    __slots__ = ("_count", "_errors", "_wait_for", "index", "is_last")

    def __init__(self, count: int) -> None:
        self.index, self.is_last = 0, count == 1
        self._count = count
        self._errors: list[GatewayError] = []
        self._wait_for: int | None = None

    def after_failure(self, error: GatewayError, was_sent: bool) -> None:
        """Moves `index` on, or raises the error that the caller should see.

        Call it only if the caller has had none of a reply.
        """
        if was_sent and not isinstance(error, _OF_THE_MODEL):
            raise error
        self._errors.append(error)
        if self.is_last:  # One that may pass says more than one that no retry can cure.
            errors = (error, *self._errors)
            raise next((e for e in errors if not isinstance(e, InvalidRequest | Forbidden)), error)
        may_pass = isinstance(error, Unavailable | Overloaded) and not isinstance(error, OverBudget)
        if self._wait_for is None and may_pass:
            self._wait_for = self.index
        self.index += 1
        if self._wait_for is None:
            self.is_last = self.index == self._count - 1
        elif self.index == self._count:
            self.index, self.is_last = self._wait_for, True
