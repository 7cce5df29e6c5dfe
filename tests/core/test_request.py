import pytest

from laneway.core.errors import MAX_MESSAGE_BYTES, BackendError, InvalidRequest
from laneway.core.request import MAX_MESSAGES, build_request
from tests.support.rig import HI

TOOLS = [{"type": "function", "function": {"name": "f"}}]


def chat(messages=HI, max_tokens=None, **parameters):
    return build_request("m", messages, None, max_tokens, parameters)


def nested(depth):
    value = 1
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    "parameters",
    [
        {"n": 1, "logprobs": False},
        {"tools": [], "tool_choice": "none", "parallel_tool_calls": False},
        {"stop": "", "logit_bias": {}, "response_format": {"type": "text"}, "anything": None},
        {"priority": -5, "cache_salt": "someone else's"},
    ],
)
def test_neutral_and_reserved_parameters_are_neither_needed_nor_sent(parameters):
    request = chat(**parameters)
    assert (request.features, request.parameters) == (set(), {})


def test_a_neutral_sampling_value_is_sent_since_the_models_default_may_differ():
    neutral = {"temperature": 1, "top_k": 0, "frequency_penalty": 0, "presence_penalty": 0.0}
    request = chat(**neutral)
    assert (request.features, request.parameters) == (set(), neutral)


def test_a_seed_means_nothing_at_temperature_zero():
    assert chat(seed=1, temperature=0).features == {"temperature"}
    assert chat(seed=1).features == {"seed"}


def test_a_prompt_can_be_scored_with_no_new_token():
    assert build_request("m", None, "a", 0, {"echo": True}).max_tokens == 0


def test_more_stop_strings_than_most_backends_take_is_a_feature():
    assert chat(stop=list("abcde")).features - chat(stop=list("abcd")).features == {
        "more_than_4_stops"
    }


def test_features_cover_unknown_parameters_images_and_schemas():
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:"}}]}]
    request = chat(image, novel=3, response_format={"type": "json_schema"})
    assert request.features == {"novel", "images", "response_format", "json_schema"}


@pytest.mark.parametrize(
    ("prompt", "features", "choices"),
    [
        ("a", set(), 2),
        (["a"], set(), 2),
        (["a", "b", "c"], {"prompt_list"}, 6),
        ([1, 2, 3], {"prompt_list"}, 2),
        ([[1], [2]], {"prompt_list"}, 4),
    ],
)
def test_each_prompt_gets_n_choices(prompt, features, choices):
    request = build_request("m", None, prompt, None, {"n": 2})
    assert (request.features - {"n", "prompt"}, request.choice_count) == (features, choices)


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"temperature": 3}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": "0.5"}, "temperature"),
        ({"n": True}, "n"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"stop": ["a", 1]}, "stop[1]"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"functions": []}, "functions"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"deep": nested(65)}, "deep"),
        ({"messages": []}, "messages"),
        ({"messages": HI * (MAX_MESSAGES + 1)}, "messages"),
        ({"messages": [{"role": "robot", "content": "x"}]}, "messages[0].role"),
        ({"messages": [*HI, {"role": "user"}]}, "messages[1].content"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
        ({"messages": ["hi"]}, "messages[0]"),
    ],
)
def test_a_bad_value_is_refused_by_name(fields, field):
    with pytest.raises(InvalidRequest) as caught:
        chat(**fields)
    assert caught.value.field == field


def test_a_long_message_is_cut_between_characters():
    message = str(BackendError("it failed", detail="é" * 20_000))
    assert len(message.encode()) <= MAX_MESSAGE_BYTES
    assert message.endswith("é...")
