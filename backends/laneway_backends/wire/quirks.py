"""Learns from a server's refusals how it differs from OpenAI's API, and adapts requests to it."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from msgspec import Struct

from laneway.adapter import GatewayError, Message, Request
from laneway_backends.wire.history import (
    with_blank_reasoning,
    with_empty_reasoning,
    with_reasoning_content,
    with_thought_signatures,
    without_cache_marks,
    without_keys,
    without_signatures,
)

Body = dict[str, Any]

# These are no features of a request, and yet no quirk may leave them out.
_NEEDED = frozenset({"query", "sampling_params", "reasoning_effort"})
# A refusal that may be of a field, though it names none.
_VAGUE = (
    r"^\W*$|extra (input|field)|additional ?propert|bad request|(unknown|unrecognized|unexpected"
    r"|unsupported|invalid) (api |request )?(param|field|argument|key|propert|request)"
)


class Quirk(NamedTuple):
    #: What a refusal says if the server has this quirk.
    words: str
    adapt: Callable[[Body], Body]
    #: Whether it holds for later requests too.
    lasts: bool = True


class _Without(Struct, frozen=True):
    """Leaves a field out, or if `value` is given, only when it has that value."""

    name: str
    value: object = None

    def __call__(self, body: Body) -> Body:
        if self.name not in body or self.value not in (None, body[self.name]):
            return body
        return {key: value for key, value in body.items() if key != self.name}


def _with_newer_limit(body: Body) -> Body:
    is_chat = "messages" in body
    return {
        "max_completion_tokens" if is_chat and k == "max_tokens" else k: v for k, v in body.items()
    }


def _in_history(rewrite: Callable[[Sequence[Message]], list[Message]]) -> Callable[[Body], Body]:
    return lambda body: (
        body | {"messages": rewrite(body["messages"])} if "messages" in body else body
    )


def unstreamed(body: Body) -> Body:
    return _Without("stream_options")(body) | {"stream": False} if "stream" in body else body


REASONING_CONTENT = Quirk(r"reasoning_content", _in_history(with_reasoning_content))
_QUIRKS = (
    Quirk(r"stream_options|include_usage", _Without("stream_options")),
    Quirk(r"encoding_format|base64", _Without("encoding_format")),
    Quirk(r"max_completion_tokens", _with_newer_limit),
    # A server that takes marks still refuses a faulty one, or one too many.
    Quirk(r"cache_control|prompt_cache_breakpoint", without_cache_marks, lasts=False),
    Quirk(
        r"thinking_blocks|extra_content|signature\W+in\W+thinking",
        _in_history(partial(without_signatures, keeps_claudes=False, keeps_geminis=False)),
        lasts=False,
    ),
    Quirk(
        r"(corrupted|invalid) thought.signature|thought.signature is (not |in)valid",
        _in_history(partial(with_thought_signatures, are_trusted=False)),
        lasts=False,
    ),
    Quirk(
        r"['\"`.]name['\"`]?:? (is unsupported|is not supported|extra inputs)",
        _in_history(partial(without_keys, keys={"name"})),
    ),
    Quirk(
        r"(extra|unknown|unrecognized|unsupported).*reasoning|reasoning.*(extra|unsupported)",
        _in_history(partial(without_keys, keys={"reasoning", "reasoning_content"})),
    ),
    REASONING_CONTENT,
    Quirk(r"reasoning_content", _in_history(with_empty_reasoning)),
    Quirk(r"reasoning_content", _in_history(with_blank_reasoning)),
)
_UNSTREAMED = Quirk(r"\bstream(ing)?\b", unstreamed, lasts=False)


class Quirks:
    """The quirks of one model on one server."""

    def __init__(self) -> None:
        self._known: list[Quirk] = []
        #: How each field that it has taken would be left out. No refusal that one caller brings
        #: about can then have the field withheld from others.
        self._accepted: set[object] = set()

    def adapt(self, body: Body) -> Body:
        for quirk in self._known:
            body = quirk.adapt(body)
        return body

    def find(
        self, request: Request, body: Body, hints: Collection[str], refusal: GatewayError
    ) -> Iterator[Quirk]:
        """Yields the quirks that a refusal speaks of and that change the body, likeliest first."""
        said = f"{refusal.field} {refusal.detail}"[:2000]
        omissions = (_omission(name, body[name], is_hint=True) for name in hints if name in body)
        doubtful = [quirk for quirk in omissions if quirk.adapt not in self._accepted]
        optional = sorted(request.parameters.keys() - request.features - _NEEDED)
        quirks = [
            *_QUIRKS,
            *(_omission(name, body[name]) for name in optional if name in body),
            *doubtful,
            _UNSTREAMED,
        ]
        if not refusal.field and request.features.isdisjoint(re.findall(r"\w+", said)):
            quirks += [quirk._replace(words=_VAGUE) for quirk in doubtful]
        for quirk in quirks:
            if re.search(quirk.words, said, re.IGNORECASE) and quirk.adapt(body) != body:
                yield quirk

    def learn(self, *helped: Quirk) -> None:
        """Remembers quirks that have helped, unless one for that request alone may be why."""
        if all(quirk.lasts for quirk in helped):
            new = (quirk for quirk in helped if quirk.adapt not in self._accepted)
            self._known += [quirk for quirk in new if quirk not in self._known]

    def note_accepted(self, body: Body, hints: Collection[str]) -> None:
        for name in (*hints, "store", "stream_options"):
            if name in body:
                self._accepted.add(_without(name, body[name]))


def _without(name: str, value: Any) -> _Without:
    """A refusal may be of a field's value alone, which is told apart where the values are few."""
    is_one_of_few = isinstance(value, int | float) or name == "service_tier"
    return _Without(name, value if is_one_of_few or value in ("24h", "in_memory") else None)


def _omission(name: str, value: Any, is_hint: bool = False) -> Quirk:
    """Returns the quirk of refusing a field that changes no answer.

    An id among the hints is always well formed, so its refusal holds for any other id.
    """
    words, adapt = rf"\b{re.escape(name).replace('_', '[_ ]')}\b", _without(name, value)
    if name == "service_tier":
        words += rf"|\b{re.escape(value)}\b.*\b(tier|processing)"
    return Quirk(words, adapt, adapt.value is not None or (is_hint and isinstance(value, str)))
