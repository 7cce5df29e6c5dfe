"""Which text the recipe trains on. tests/engines runs it whole, with torch."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from laneway.jobs import tuning


@pytest.fixture(scope="module")
def spans_to_learn():
    absent = {name: mock.Mock(TrainerCallback=object) for name in ("torch", "transformers", "peft")}
    with mock.patch.dict(sys.modules, absent):
        return runpy.run_path(str(Path(tuning.__file__).with_name("recipe.py")))["spans_to_learn"]


def tagged(turns, add_generation_prompt=False, **_):
    text = "".join(f"<{turn['role']}>{turn['content']}</>" for turn in turns)
    return text + "<assistant>" * add_generation_prompt


def like_mistral(turns, **_):
    """Puts the system prompt in a user's turn, and only if that is the last."""
    (system, *rest), text = turns, ""
    for turn in rest:
        opening = f"{system['content']}\n" if turn is rest[-1] else ""
        is_user = turn["role"] == "user"
        text += f"[I]{opening}{turn['content']}[/I]" if is_user else f" {turn['content']}</s>"
    return text


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            tagged,
            {"<system>S</><user>a</><assistant>A</><user>b</><assistant>B</>": ["A</>", "B</>"]},
        ),
        (
            like_mistral,
            {"[I]S\na[/I] A</s>": ["A</s>"], "[I]a[/I] A</s>[I]S\nb[/I] B</s>": ["B</s>"]},
        ),
    ],
)
def test_each_answer_is_learned_after_the_prompt_that_serving_would_build(
    spans_to_learn, template, expected
):
    roles = ("system", "user", "assistant", "user", "assistant")
    messages = [
        {"role": role, "content": text, "weight": role == "assistant"}
        for role, text in zip(roles, "SaAbB", strict=True)
    ]
    tokenizer = SimpleNamespace(apply_chat_template=template)
    texts = spans_to_learn(tokenizer, {"messages": messages, "tools": None})
    assert {text: [text[s.start : s.stop] for s in texts[text]] for text in texts} == expected
