"""Follows a job of either kind on standard error, through outages of the gateway."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import grpc
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from laneway.cli.text import one_line
from laneway.client import LanewayError
from laneway.v1.jobs_pb2 import Job, JobState

T = TypeVar("T")

PLAIN_LINE_EVERY_S = 10.0
_TRANSIENT = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
)

terminal = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)


class Bar:
    """A progress bar. Where there is no terminal, it prints a plain line now and then."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        progress.add_task("", total=None, figures="")
        (self._task,) = progress.tasks
        self._printed_at = time.monotonic()

    @property
    def per_second(self) -> float | None:
        return self._task.speed

    @property
    def left_s(self) -> float | None:
        return self._task.time_remaining

    def move(self, doing: str, done: int, total: int) -> None:
        task = self._task
        if not task.description:  # Work from before attaching must not count toward the rate.
            self._progress.reset(task.id, completed=done)
        self._progress.update(task.id, description=doing, completed=done, total=total or None)

    def show(self, heading: str, figures: Sequence[str], force: bool = False) -> None:
        """Shows the figures beside the bar, or after `heading` in a plain line."""
        self._progress.update(self._task.id, figures=", ".join(figures))
        is_due = force or time.monotonic() - self._printed_at > PLAIN_LINE_EVERY_S
        if self._progress.disable and is_due:
            self._printed_at = time.monotonic()
            terminal.print(", ".join([heading, *figures]))


@contextmanager
def progress_bar() -> Iterator[Bar]:
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(20),
        MofNCompleteColumn(),
        TextColumn("{task.fields[figures]}", markup=False),
        console=terminal,
        transient=True,
        disable=not terminal.is_terminal,
    ) as progress:
        yield Bar(progress)


def state_of(job: Job) -> str:
    return JobState.Name(job.state).removeprefix("JOB_STATE_").lower()


def reconnecting(stream: Callable[[int], Iterator[T]]) -> Iterator[T]:
    """Reopens a stream after each outage, passing it the number of items received so far."""
    had, complained = 0, False
    while True:
        try:
            for item in stream(had):
                had, complained = had + 1, False
                yield item
        except LanewayError as error:
            if error.code not in _TRANSIENT:
                raise
            if not complained:
                cause = error.message if error.reason else "the gateway is not answering"
                terminal.print(f"Waiting: {one_line(cause)}")
            complained = True
            time.sleep(1)
        else:
            return
