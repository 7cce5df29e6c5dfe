"""Reads log probabilities, in chat's shape or that of text completions, or a mix of the two."""

from collections.abc import Sequence
from itertools import chain, repeat
from typing import Any

from msgspec import Struct

from laneway.adapter import TokenLogprob


class _Alternative(Struct, gc=False):
    token: str | int | None = None
    logprob: float | None = None
    bytes: list[int] | None = None

    @property
    def text(self) -> str:
        return "" if self.token is None else str(self.token)


_Alternatives = list[_Alternative | tuple[str | int, float]] | dict[str, Any] | None


class Entry(_Alternative, gc=False):
    top_logprobs: _Alternatives = None

    def read(self) -> TokenLogprob:
        return TokenLogprob(self.text, self.logprob, self.bytes, _alternatives(self.top_logprobs))


class Logprobs(Struct, gc=False):
    """They are in `content` for chat, and in three parallel lists for text."""

    content: list[Entry] | None = None
    tokens: list[str | int] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[_Alternatives] | dict[str, Any] | None = None

    @property
    def is_of_token_ids(self) -> bool:
        return bool(self.content and self.content[0].token is None)

    def read(self) -> Sequence[TokenLogprob]:
        if not self.tokens:
            return [entry.read() for entry in self.content or ()]
        tops = self.top_logprobs or []
        each_top = chain(tops if isinstance(tops, list) else [tops], repeat(None))
        columns = zip(self.tokens, self.token_logprobs or (), each_top, strict=False)
        return [Entry(token, logprob, None, top).read() for token, logprob, top in columns]


def _alternatives(given: _Alternatives) -> list[TokenLogprob]:
    """Reads a list of entries or pairs, one entry, or a map by token."""
    if not isinstance(given, dict):
        entries = (_Alternative(*e) if isinstance(e, tuple) else e for e in given or ())
        return [TokenLogprob(each.text, each.logprob, each.bytes) for each in entries]
    if isinstance(token := given.get("token"), str):
        given = {token: given.get("logprob")}
    return [TokenLogprob(k, float(v)) for k, v in given.items() if _is_number(v)]


def _is_number(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**63)
