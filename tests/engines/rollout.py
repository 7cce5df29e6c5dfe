"""Prints a rollout of three turns by `renderers`, as JSON. Run it with vLLM's Python."""

import asyncio
import json
import sys

from openai import AsyncOpenAI
from renderers.base import create_renderer, load_tokenizer
from renderers.client import generate

QUESTIONS = ("Tell me a long story about a lighthouse.", "Who lived there?", "What came next?")


async def roll_out(url, model):
    renderer, messages, turns = create_renderer(load_tokenizer(model)), [], []
    async with AsyncOpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0) as client:
        for question in QUESTIONS:
            messages.append({"role": "user", "content": question})
            turn = await generate(
                client=client,
                renderer=renderer,
                messages=messages,
                model=model,
                sampling_params={"temperature": 0, "max_tokens": 40, "min_tokens": 40},
                extra_headers={"x-session-id": "rollout-1"},
            )
            messages.append({"role": "assistant", "content": turn["content"]})
            kept = ("prompt_ids", "completion_ids", "completion_logprobs", "finish_reason")
            turns.append({name: turn[name] for name in kept})
    return turns


if __name__ == "__main__":
    print(json.dumps(asyncio.run(roll_out(*sys.argv[1:])), default=lambda array: array.tolist()))
