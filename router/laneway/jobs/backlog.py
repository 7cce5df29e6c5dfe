"""Estimates the work that batch jobs have left on each model, from a sample of their lines.

One line cannot stand for a job, whose lines may differ in model, length and the rules that match.
"""

import asyncio
import contextlib
import math
import random
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace

from laneway.core.errors import Forbidden, GatewayError, InvalidRequest
from laneway.core.request import BYTES_A_TOKEN, ONLY_MODEL, read_prompt
from laneway.jobs.context import WorkerContext
from laneway.jobs.job import Job, Line, State
from laneway.jobs.readers.endpoints import read_line_call
from laneway.jobs.readers.requests import with_parameters
from laneway.jobs.store import lines
from laneway.protocols.body import count_values
from laneway.serving.permits import Permit

RESAMPLE_EVERY_S = 10.0
# Many are drawn, because those that already have results cannot be sampled.
DRAWN_LINES = 2048


class JobBacklog(NamedTuple):
    """The part of a job's remaining work that goes to one model, under one policy."""

    #: Empty if the lines name no model.
    model: str
    #: The tags that policy requires of its backends.
    require: frozenset[str]
    lines: float
    #: Averages per line. `reply_tokens` is 0 until a reply has been seen.
    prompt_tokens: float
    reply_tokens: float
    max_tokens: float
    time_left_s: float
    max_per_s: float


@dataclass(slots=True)
class _Sample:
    due_at: float
    size: int = 0
    #: The lengths of the sampled prompts, by model and required tags.
    tokens: dict[tuple[str, frozenset[str]], list[float]] = field(default_factory=dict)


class Backlogs:
    """Samples at most one job after each poll of the store, however many jobs there are."""

    def __init__(self, context: WorkerContext) -> None:
        #: Only pools are sized, so a fleet without them takes no samples.
        self.are_needed = False
        self._context = context
        self._jobs: dict[int, Job] = {}
        self._samples: dict[int, _Sample] = {}
        self._polled = asyncio.Event()

    def update(self, active: Iterable[Job]) -> None:
        knows = self._context.dispatcher.tenants.knows
        self._jobs = {
            job.key: job
            for job in active
            if self.are_needed and job.is_batch and job.state is State.RUNNING and knows(job.tenant)
        }
        self._samples = {key: self._samples.get(key) or _Sample(-math.inf) for key in self._jobs}
        if self._jobs:
            self._polled.set()

    def __iter__(self) -> Iterator[JobBacklog]:
        for key, job in self._jobs.items():
            sample, spec, done = self._samples[key], job.batch, job.succeeded
            max_tokens = spec.parameters.get("max_tokens")
            for (model, require), tokens in sample.tokens.items():
                share = len(tokens) / sample.size
                yield JobBacklog(
                    model,
                    require,
                    share * (job.total - job.answered),
                    fmean(tokens),
                    job.completion_tokens / done if done else 0.0,
                    max_tokens if isinstance(max_tokens, int | float) else math.inf,
                    job.deadline - time.time(),
                    spec.requests_per_second or math.inf,  # Each model has it all in its turn.
                )

    async def run(self) -> None:
        while await self._polled.wait():
            self._polled.clear()
            key = min(self._samples, key=lambda key: self._samples[key].due_at, default=None)
            if key is not None and self._samples[key].due_at <= time.monotonic():
                with contextlib.suppress(GatewayError):  # The last sample serves until the next.
                    await self._resample(self._jobs[key], self._samples[key])

    async def _resample(self, job: Job, sample: _Sample) -> None:
        sample.due_at = time.monotonic() + RESAMPLE_EVERY_S
        # Every replica draws the same lines each time, so the estimate is steady.
        drawn = random.Random(job.id).sample(range(1, job.total + 1), min(job.total, DRAWN_LINES))
        tokens = defaultdict(list)
        with self._context.dispatcher.permits.hold_for(job.tenant) as permit:
            permit.hold("page", lines.PAGE_MEMORY_BYTES)
            page = await self._context.database.read(lines.sample, job.key, drawn)
            permit.hold("page", size_bytes := sum(len(line.body) for line in page), must=True)
            # Parsing is charged to the tenant, so very long lines are sampled less often.
            sample.due_at += RESAMPLE_EVERY_S * max(0, size_bytes / lines.PAGE_BYTES - 1)
            for line in (each for each in page if not each.problem):
                with contextlib.suppress(InvalidRequest, Forbidden):  # It will reach no backend.
                    model, require, length = await self._measure(job, line, permit)
                    tokens[model, require].append(length)
                await asyncio.sleep(0)
        sample.size, sample.tokens = len(page), tokens

    async def _measure(
        self, job: Job, line: Line, permit: Permit
    ) -> tuple[str, frozenset[str], float]:
        """Returns the model that a line would try first, its required tags and its tokens."""
        dispatcher, body = self._context.dispatcher, with_parameters(line.body, job.batch)
        await permit.before_parsing(body, count_values)
        call = read_line_call(line.endpoint, body)[0]
        # With a session, the line is on the same side of a split in every sample.
        call = replace(call, session=call.session or f"{job.id}-{line.number}")
        tenant = dispatcher.tenants.get(job.tenant)
        call, verdict = dispatcher.resolver.first_choice(call, tenant, time.monotonic())
        model = "" if call.request.model == ONLY_MODEL else call.request.model
        return model, verdict.require, read_prompt(call.request)[1] / BYTES_A_TOKEN
