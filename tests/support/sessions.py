"""Long conversations for a scheduler that is driven by hand."""

import random

from laneway.core.events import Load
from laneway.scheduling.state.prefixes import hash_prefixes
from tests.support.fleets import Bench

PATIENT = {"ttft": "15s", "tpot": "1s"}


def text(conversation, tokens):
    """A longer text of the same conversation begins with the shorter."""
    return random.Random(conversation).randbytes(4 * tokens)


class Agents(Bench):
    def __init__(self, names, keys=None, kv_tokens=1_000_000, **sections):
        super().__init__(names, keys, **{"classes": {"interactive": PATIENT}} | sections)
        for name in self.scheduler.backends:
            self.scheduler.scraped(name, Load(0, 0, None, kv_tokens), self.now)

    def next_turn(self, conversation, tokens, prompt=None, **fields):
        prefixes = hash_prefixes(prompt or text(conversation, tokens), ("", "m"))
        return self.queued(tokens=tokens, prefixes=prefixes, **{"session": conversation} | fields)

    def start(self, *arguments, **fields):
        self.scheduler.submit(self.next_turn(*arguments, **fields), self.now)
        (lease,) = self.decide()
        return lease

    def turn(self, *arguments, usage=None, **fields):
        self.finish(lease := self.answer(self.start(*arguments, **fields)), usage)
        return lease
