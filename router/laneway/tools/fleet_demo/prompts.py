"""Turns the simulator's arrivals into text for a caller to send, and that text back into them."""

import random

from laneway.adapter import Request, message_text
from laneway.core.request import BYTES_A_TOKEN
from laneway.scheduling.state.prefixes import hash_prefixes
from laneway.tools.simulation.traffic import SYSTEM_TOKENS, Arrival

TOKEN = "tok "


def write_prompt(arrival: Arrival) -> str:
    """Writes a prompt that holds the reply's length, which `max_tokens` would give away.

    The random part keeps the gateway from taking two prompts to share a prefix.
    """
    opening = f"{arrival.reply_tokens} {random.getrandbits(64):x} "
    return opening.ljust(arrival.prompt_tokens * BYTES_A_TOKEN, ".")


def read_prompt(request: Request) -> Arrival:
    """Reads what a request asks of a device. A continuation asks for the rest of its reply."""
    texts = [message_text(message) for message in request.messages]
    wanted = texts[-1].partition(" ")[0]
    reply_tokens = int(wanted) if wanted.isdecimal() and len(wanted) < 5 else 1
    prompt = "".join([*texts, request.reply_so_far]).encode()
    return Arrival(
        0,
        len(prompt) // BYTES_A_TOKEN + 1,
        max(1, reply_tokens - request.reply_so_far.count(TOKEN)),
        prefixes=hash_prefixes(prompt, ("", "")),
    )


class Conversation:
    """An agent's messages. Each turn repeats the last, after a system prompt that all share."""

    def __init__(self) -> None:
        self._messages = [{"role": "system", "content": "." * SYSTEM_TOKENS * BYTES_A_TOKEN}]
        self._tokens = SYSTEM_TOKENS

    def messages_for(self, turn: Arrival) -> list[dict[str, str]]:
        if turn.prompt_tokens <= self._tokens:  # The agent has compacted its history.
            self._messages, self._tokens = self._messages[:1], SYSTEM_TOKENS
        added = write_prompt(Arrival(0, turn.prompt_tokens - self._tokens, turn.reply_tokens))
        sent = [*self._messages, {"role": "user", "content": added}]
        self._messages = [*sent, {"role": "assistant", "content": TOKEN * turn.reply_tokens}]
        self._tokens = turn.prompt_tokens + turn.reply_tokens
        return sent
