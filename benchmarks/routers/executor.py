"""An executor for vLLM that computes nothing, and sleeps for as long as a GPU's step would take.

This module runs in vLLM's environment. The API server, tokenizer, scheduler, prefix cache, metrics
and KV events are vLLM's own. `BENCHMARK_ENGINE` names one of the roofline model's engines.
"""

import os
import random
import time
from concurrent.futures import Future
from typing import Any

import torch
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.outputs import ModelRunnerOutput

from benchmarks.routers.language import END, answer
from benchmarks.routers.roofline import ENGINES

#: The standard deviation of a step's time, as a share of it.
NOISE = 0.03


class _Step(Future[ModelRunnerOutput]):
    def __init__(self, ends_at: float, output: ModelRunnerOutput) -> None:
        super().__init__()
        self.ends_at, self._output = ends_at, output

    def result(self, timeout: float | None = None) -> ModelRunnerOutput:
        time.sleep(max(0, self.ends_at - time.monotonic()))
        return self._output


class SleepingExecutor(Executor):
    def _init_executor(self) -> None:
        # On a GPU, vLLM plans a step while the last one runs. Its CPU platform turns that off.
        self.scheduler_config.async_scheduling = True
        name = os.environ["BENCHMARK_ENGINE"]
        self._engine, self._dice = ENGINES[name], random.Random(name)
        #: The length of each request's prompt, and the ids that answer it.
        self._requests: dict[str, tuple[int, list[int]]] = {}
        self._step = _Step(0, ModelRunnerOutput([], {}, []))

    @classmethod
    def supports_async_scheduling(cls) -> bool:
        return True

    def check_health(self) -> None:
        """There is no worker that could have failed."""

    def collective_rpc(self, method: Any, *_: Any, **__: Any) -> list[Any]:
        """Describes one small layer, and the memory that gives the KV cache its size."""
        size = self.cache_config.block_size
        layer = FullAttentionSpec(
            block_size=size, num_kv_heads=1, head_size=32, dtype=torch.float32
        )
        answers = {
            "get_kv_cache_spec": {"model.layers.0.self_attn.attn": layer},
            "get_supported_kv_cache_layouts": ["LBHNC"],
            "determine_available_memory": layer.page_size_bytes * (self._engine.kv_tokens // size),
            "get_supported_tasks": ("generate",),
        }
        return [] if method == "compile_or_warm_up_model" else [answers.get(method)]

    def execute_model(self, scheduler_output: SchedulerOutput, non_block: bool = False) -> _Step:
        names, batch, sampled = [], [], []
        for name, computed, written in self._progress(scheduler_output):
            prompt_tokens, reply = self._requests[name]
            new = scheduler_output.num_scheduled_tokens[name]
            names.append(name)
            batch.append((new, computed))
            in_prefill = computed + new < prompt_tokens + written
            sampled.append([] if in_prefill else reply[written : written + 1] or [END])
        step_s = self._engine.step_s(batch) * self._dice.gauss(1, NOISE)
        output = ModelRunnerOutput(names, {name: n for n, name in enumerate(names)}, sampled)
        self._step = _Step(max(time.monotonic(), self._step.ends_at) + step_s, output)
        return self._step

    def sample_tokens(self, grammar_output: Any, non_block: bool = False) -> _Step:
        return self._step

    def _progress(self, plan: SchedulerOutput) -> list[tuple[str, int, int]]:
        """Returns each scheduled request, with how many tokens it has computed and written."""
        for name in plan.finished_req_ids:
            self._requests.pop(name, None)
        old = plan.scheduled_cached_reqs
        rows = list(zip(old.req_ids, old.num_computed_tokens, old.num_output_tokens, strict=True))
        for new in plan.scheduled_new_reqs:  # A preempted request comes back as a new one.
            prompt = new.prompt_token_ids
            self._requests[new.req_id] = len(prompt), answer(prompt)
            written = len(new.prefill_token_ids or prompt) - len(prompt)
            rows.append((new.req_id, new.num_computed_tokens, written))
        return rows


class CacheReset:
    """Middleware that serves `/reset_prefix_cache`, which fails while any request holds a block.

    The development mode of vLLM has this route too, but adds others that a gateway would poll.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope.get("path") == "/reset_prefix_cache":
            is_reset = await scope["app"].state.engine_client.reset_prefix_cache()
            app = Response(status_code=200 if is_reset else 409)
        await app(scope, receive, send)
