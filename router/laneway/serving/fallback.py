"""Goes on to a request's next model when one cannot answer."""

from collections.abc import Awaitable, Callable, Sequence
from time import monotonic
from typing import TypeVar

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
from laneway.telemetry.record import RequestRecord

M = TypeVar("M")
T = TypeVar("T")

_OF_THE_MODEL = BackendError, Overloaded, Unavailable, ContextTooLong


async def first_answer(
    models: Sequence[M],
    record: RequestRecord,
    answer: Callable[[M, Sequence[M] | None], Awaitable[T]],
    may_go_on: Callable[[GatewayError], bool],
) -> T:
    """Tries each model in turn, and returns the first answer.

    The request does not wait for a model that is down or over its limits. If no model can answer
    now, the request goes back to the first such model and waits there. `answer` is given a model
    and the models after it, or None for those on the last try.
    """
    index, wait_for, is_last = 0, None, len(models) == 1
    while True:
        attempts_before = len(record.leases)
        try:
            return await answer(models[index], None if is_last else models[index + 1 :])
        except GatewayError as error:
            was_sent = len(record.leases) > attempts_before
            if not may_go_on(error) or (was_sent and not isinstance(error, _OF_THE_MODEL)):
                raise
            if is_last:  # An error that may pass says more than one that no retry can cure.
                errors = (error, *(earlier for _, earlier in record.fallbacks))
                curable = (e for e in errors if not isinstance(e, InvalidRequest | Forbidden))
                chosen = next(curable, error)
                raise chosen from chosen.__cause__
            if wait_for is None and _may_pass(error):
                wait_for = index
            record.fell_back(error, monotonic())
        index += 1
        if wait_for is None:
            is_last = index == len(models) - 1
        elif index == len(models):
            index, is_last = wait_for, True


def _may_pass(error: GatewayError) -> bool:
    return isinstance(error, Unavailable | Overloaded) and not isinstance(error, OverBudget)
