"""Claude's signed thinking, which each API hands to its caller and reads back on the next turn.

In the chat form it is a message's `thinking_blocks`, a list in the shapes of the Messages API.
"""

import base64
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from laneway.core.events import Delta
from laneway.core.extras import Extras

#: The signature of any other model's reasoning. Some clients drop a block that has none.
UNSIGNED = "unsigned"

_PACKED = "laneway:"
_NotEmpty = Annotated[str, Meta(min_length=1)]


class Thinking(Struct, tag="thinking"):
    thinking: str
    signature: _NotEmpty


class RedactedThinking(Struct, tag="redacted_thinking"):
    data: _NotEmpty


Signed = Thinking | RedactedThinking


def signed_in(delta: Delta) -> list[Signed]:
    """Returns the blocks that a delta ends. Each has its whole text, which came as reasoning."""
    given = delta.extras.message.get("thinking_blocks") if delta.extras else None
    # A proxy behind the `openai` adapter may send pieces of blocks, which have no `index`.
    if not isinstance(given, list) or not all(isinstance(b, dict) and "index" in b for b in given):
        return []
    try:
        return msgspec.convert(given, list[Signed])
    except ValueError:
        return []


def in_blocks(choice: Delta) -> list[Delta]:
    """Splits a whole choice into a delta for each signed block, and one for all the rest."""
    if not ((blocks := signed_in(choice)) and (extras := choice.extras)):
        return [choice]
    deltas = [
        Delta(
            reasoning=block.thinking if isinstance(block, Thinking) else "",
            extras=Extras(message={"thinking_blocks": [given]}),
        )
        for block, given in zip(blocks, extras.message["thinking_blocks"], strict=True)
    ]
    unsigned = choice.reasoning.removeprefix("".join(each.reasoning for each in deltas))
    others = replace(extras, message=extras.message | {"thinking_blocks": []})
    return [*deltas, replace(choice, reasoning=unsigned, extras=others)]


def packed(block: Signed) -> str:
    """Returns a block as the `encrypted_content` of a reasoning item of the Responses API."""
    return _PACKED + base64.b64encode(msgspec.json.encode(block)).decode()


def unpacked(encrypted_content: str) -> Signed | None:
    """Returns None for what `packed` did not write, such as OpenAI's own."""
    if not encrypted_content.startswith(_PACKED):
        return None
    try:
        json = base64.b64decode(encrypted_content.removeprefix(_PACKED))
        block: Signed = msgspec.json.decode(json, type=Signed)
    except (ValueError, RecursionError):
        return None
    return block
