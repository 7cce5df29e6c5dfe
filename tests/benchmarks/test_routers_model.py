import random

import pytest
from tokenizers import Tokenizer

from benchmarks.routers import language
from benchmarks.routers.callers import agent_turns
from benchmarks.routers.roofline import ENGINES, GPT_OSS_120B, LLAMA_70B_FP8
from benchmarks.routers.scenarios import AGENTS, CROWDED
from laneway.tools.simulation.traffic import SYSTEM_TOKENS

DENSE, SPARSE = ENGINES["llama-70b-2xh200"], ENGINES["gpt-oss-120b-2xh100"]


def test_a_lone_token_takes_longer_than_reading_the_weights_but_not_twice_as_long():
    reading_s = 70e9 / (2 * 4.8e12)
    assert reading_s < DENSE.step_s([(1, 100)]) < 2 * reading_s


def test_a_dense_step_is_flat_until_compute_binds_it():
    assert DENSE.step_s([(64, 0)]) == pytest.approx(DENSE.step_s([(1, 0)]), rel=0.1)
    assert DENSE.step_s([(2048, 0)]) == pytest.approx(2 * DENSE.step_s([(1024, 0)]), rel=0.1)


def test_a_mixture_of_experts_reads_more_weights_until_it_touches_them_all():
    assert [round(GPT_OSS_120B.experts_touched(n)) for n in (1, 1000)] == [4, 128]
    assert LLAMA_70B_FP8.experts_touched(1) == LLAMA_70B_FP8.experts_touched(1000) == 1
    one, some, more = (SPARSE.step_s([(1, 100)] * n) for n in (1, 65, 129))
    assert some - one > 3 * (more - some) > 0


def test_a_context_costs_bandwidth_in_decode_and_far_more_compute_in_prefill():
    decode_s, prefill_s = (DENSE.step_s([(n, 65_536)]) - DENSE.step_s([(n, 0)]) for n in (1, 2048))
    assert prefill_s > 100 * decode_s > 0


@pytest.mark.parametrize("begun", [0, 2, 5])
def test_the_model_counts_to_the_last_number_and_continues_a_reply(tmp_path, begun):
    language.write_model(tmp_path)
    tokenizer, dice = Tokenizer.from_file(str(tmp_path / "tokenizer.json")), random.Random(0)
    history = language.prompt(dice, 20, 9) + language.reply(9) + language.prompt(dice, 30, 5)
    ids = tokenizer.encode(f"{history} assistant:{language.reply(begun)}").ids
    assert len(ids) == 20 + 9 + 30 + 1 + begun
    *words, last = language.answer(ids)
    assert language.reply(begun) + tokenizer.decode(words) == language.reply(5)
    assert last == language.END


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_the_caches_hold_the_agents_at_their_fifteenth_turn_but_not_the_crowd_at_its_fifth(seed):
    def held(scenario, turn):
        sessions = agent_turns(scenario.agents, 100, seed)
        return sum(turns[:turn][-1].prompt_tokens - SYSTEM_TOKENS for turns in sessions)

    room = sum(ENGINES[name].kv_tokens - SYSTEM_TOKENS for name in AGENTS.fleet.engines)
    assert held(AGENTS, 15) < room < held(CROWDED, 5)
