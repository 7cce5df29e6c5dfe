"""Questions to the other replicas, and their answers. Updates carry both."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from laneway.cluster.update import ReplicaUpdate

PATIENCE_S = 1.5
MAX_ANSWERING = 100


class Answers(NamedTuple):
    given: list[bytes]
    #: The number of replicas that did not answer in time, or could not be asked.
    missing: int


@dataclass(slots=True)
class _Open:
    awaited: set[str]
    answers: list[bytes] = field(default_factory=list)
    done: asyncio.Event = field(default_factory=asyncio.Event)


class Queries:
    def __init__(self) -> None:
        #: A handler per topic. It takes a question's subject, and returns any answer.
        self.handlers: dict[str, Callable[[str], Awaitable[bytes | None]]] = {}
        self.peers: Collection[str] = ()
        #: How many more replicas may be serving that cannot be heard now.
        self.unheard = 0
        self._open: dict[str, _Open] = {}
        self._questions: dict[str, tuple[str, str]] = {}
        self._answers: dict[str, bytes] = {}
        self._answering: set[asyncio.Task[None]] = set()

    async def ask(self, topic: str, subject: str = "") -> Answers:
        if not self.peers:
            return Answers([], self.unheard)
        name = secrets.token_hex(8)
        query = self._open[name] = _Open(set(self.peers))
        self._questions[name] = topic, subject
        timer = asyncio.get_running_loop().call_later(PATIENCE_S, query.done.set)
        try:
            await query.done.wait()
            return Answers(query.answers, len(query.awaited) + self.unheard)
        finally:
            timer.cancel()
            del self._open[name]
            self._questions.pop(name, None)

    def tell(self, update: ReplicaUpdate) -> bool:
        """Adds queued questions and answers to an update, and returns whether there were any."""
        if not (self._questions or self._answers):
            return False
        update.questions, self._questions = self._questions, {}
        update.answers, self._answers = self._answers, {}
        return True

    def receive(self, update: ReplicaUpdate) -> None:
        for name, (topic, subject) in update.questions.items():
            if topic in self.handlers and len(self._answering) < MAX_ANSWERING:
                self._answering.add(task := asyncio.create_task(self._answer(name, topic, subject)))
                task.add_done_callback(self._answering.discard)
        for name, answer in update.answers.items():
            if query := self._open.get(name):
                query.answers.append(answer)
                query.awaited.discard(update.sender)
                if not query.awaited:
                    query.done.set()

    async def _answer(self, name: str, topic: str, subject: str) -> None:
        answer = await self.handlers[topic](subject)
        self._answers[name] = answer or b""
