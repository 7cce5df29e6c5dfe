"""What a server that is nearly OpenAI's wants otherwise, as learned from its refusals."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from laneway.adapter import Message
from laneway_backends.wire.history import with_reasoning_content, without_reasoning

Body = dict[str, Any]


class Quirk(NamedTuple):
    #: What a refusal says if the server has this quirk.
    words: str
    adapt: Callable[[Body], Body]


def _without(name: str) -> Callable[[Body], Body]:
    return lambda body: {key: value for key, value in body.items() if key != name}


def _with_newer_limit(body: Body) -> Body:
    is_chat = "messages" in body
    return {
        "max_completion_tokens" if is_chat and k == "max_tokens" else k: v for k, v in body.items()
    }


def _in_history(rewrite: Callable[[Sequence[Message]], list[Message]]) -> Callable[[Body], Body]:
    return lambda body: (
        body | {"messages": rewrite(body["messages"])} if "messages" in body else body
    )


def _unstreamed(body: Body) -> Body:
    return _without("stream_options")(body) | {"stream": False} if "stream" in body else body


REASONING_CONTENT = Quirk(r"reasoning_content", _in_history(with_reasoning_content))
# Those that hold for every request once they have been seen.
_LASTING = (
    Quirk(r"stream_options|include_usage", _without("stream_options")),
    Quirk(r"encoding_format|base64", _without("encoding_format")),
    Quirk(r"max_completion_tokens", _with_newer_limit),
    Quirk(
        r"(extra|unknown|unrecognized|unsupported).*reasoning|reasoning.*(extra|unsupported)",
        _in_history(without_reasoning),
    ),
    REASONING_CONTENT,
)
#: For a request that has something in it which the server cannot stream.
UNSTREAMED = Quirk(r"\bstream(ing)?\b", _unstreamed)


def find_quirk(body: Body, refusal: str) -> Quirk | None:
    """Returns a quirk that a refusal speaks of, and that would change the body."""
    spoken = (
        q for q in (*_LASTING, UNSTREAMED) if re.search(q.words, refusal[:2000], re.IGNORECASE)
    )
    return next((quirk for quirk in spoken if quirk.adapt(body) != body), None)
