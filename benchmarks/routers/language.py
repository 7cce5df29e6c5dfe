"""The language of the benchmark's model, in which every word is one token.

A prompt is random words and then a number, such as " the and for 3". The reply counts to that
number: " w1 w2 w3". So a caller can check it, and `max_tokens` does not give its length away.
"""

import json
import random
from collections.abc import Sequence
from pathlib import Path

LONGEST_REPLY, LONGEST_CONTEXT = 2048, 131_072
END = 1

# With its space, each has four bytes, as a token of English has on average.
_WORDS = [f"{first}{vowel}{last}" for first in "bdmst" for vowel in "aeio" for last in "gnp"]
_COUNTS = range(1, LONGEST_REPLY + 1)
_TOKENS = [
    "<unk>",
    "<end>",
    *(f"▁{word}" for word in (*_WORDS, *_COUNTS, *(f"w{n}" for n in _COUNTS))),
]
_NUMBER_ZERO, _REPLY_ZERO = _TOKENS.index("▁1") - 1, _TOKENS.index("▁w1") - 1
_TEMPLATE = (
    "{% for m in messages %} {{ m.role }}:{{ m.content }}{% endfor %}"
    "{{ ' assistant:' if add_generation_prompt }}"
)


def prose(dice: random.Random, tokens: int) -> str:
    return " " + " ".join(dice.choices(_WORDS, k=tokens))


def prompt(dice: random.Random, tokens: int, reply_tokens: int) -> str:
    return f"{prose(dice, max(1, tokens - 1))} {reply_tokens}"


def reply(tokens: int) -> str:
    return "".join(f" w{n}" for n in range(1, tokens + 1))


def answer(prompt_ids: Sequence[int]) -> list[int]:
    """Returns the ids that follow a prompt, which may end with the first part of its reply."""
    numbers = (each for each in reversed(prompt_ids) if _NUMBER_ZERO < each <= _REPLY_ZERO)
    wanted = next(numbers, _NUMBER_ZERO + 1) - _NUMBER_ZERO
    return [*range(max(prompt_ids[-1], _REPLY_ZERO) + 1, _REPLY_ZERO + wanted + 1), END]


def write_model(folder: Path) -> None:
    """Writes the tokenizer, and the configuration of a model that has no weights."""
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "never", "split": True}
    ids = {token: number for number, token in enumerate(_TOKENS)}
    files = {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": spaces,
            "decoder": spaces,
            "model": {"type": "WordLevel", "unk_token": "<unk>", "vocab": ids},
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "<end>",
            "unk_token": "<unk>",
            "model_max_length": LONGEST_CONTEXT,
            "chat_template": _TEMPLATE,
        },
        "config.json": {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "vocab_size": len(ids),
            "hidden_size": 64,
            "intermediate_size": 64,
            "num_attention_heads": 1,
            "num_hidden_layers": 1,
            "max_position_embeddings": LONGEST_CONTEXT,
            "eos_token_id": END,
            "dtype": "float32",
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
