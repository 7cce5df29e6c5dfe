"""Questions to the other replicas, and their answers. Bulletins carry both."""

import asyncio
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from laneway.replicas.bulletin import Bulletin

# A replica of an earlier release never answers.
PATIENCE_S = 1.5


@dataclass(slots=True)
class _Open:
    awaited: set[str]
    answers: list[bytes] = field(default_factory=list)
    done: asyncio.Event = field(default_factory=asyncio.Event)


class Queries:
    def __init__(self) -> None:
        #: Returns this replica's answer to a question.
        self.answer: Callable[[str], bytes] = lambda _: b""
        self._open: dict[str, _Open] = {}
        self._questions: dict[str, str] = {}
        self._answers: dict[str, bytes] = {}

    async def ask(self, question: str, peers: Collection[str]) -> tuple[list[bytes], int]:
        """Returns the answers, and how many of the peers gave none in time."""
        if not peers:
            return [], 0
        name = secrets.token_hex(8)
        query = self._open[name] = _Open(set(peers))
        self._questions[name] = question
        timer = asyncio.get_running_loop().call_later(PATIENCE_S, query.done.set)
        try:
            await query.done.wait()
            return query.answers, len(query.awaited)
        finally:
            timer.cancel()
            del self._open[name]
            self._questions.pop(name, None)

    def tell(self, bulletin: Bulletin) -> bool:
        """Puts what is waiting in a bulletin, and returns whether anything was."""
        if not (self._questions or self._answers):
            return False
        bulletin.questions, self._questions = self._questions, {}
        bulletin.answers, self._answers = self._answers, {}
        return True

    def receive(self, bulletin: Bulletin) -> None:
        for name, question in bulletin.questions.items():
            self._answers[name] = self.answer(question)
        for name, answer in bulletin.answers.items():
            if query := self._open.get(name):
                query.answers.append(answer)
                query.awaited.discard(bulletin.sender)
                if not query.awaited:
                    query.done.set()
