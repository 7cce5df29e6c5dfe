"""Runs a prepared model on CTranslate2. Every call blocks, so it belongs on a worker thread."""

import json
from collections.abc import Callable
from pathlib import Path
from threading import Event
from typing import Any

import ctranslate2
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from laneway.adapter import ContextTooLong, Finish, InvalidRequest, Request, Usage
from laneway_backends.embedded.stops import StopFilter
from laneway_backends.embedded.template import ChatTemplate

_DEFAULT_CONTEXT_TOKENS = 2048
_MAX_CHARS_A_TOKEN = 64  # Refuses a huge prompt before spending gigabytes to tokenize it.


class Engine:
    def __init__(
        self, folder: Path, device: str, compute_type: str, slots: int, threads: int
    ) -> None:
        self._generator = ctranslate2.Generator(
            str(folder),
            device,
            compute_type=compute_type,
            inter_threads=slots,
            intra_threads=threads,
        )
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._template = ChatTemplate(folder)
        self._defaults = _read_json(folder / "generation_config.json")
        limits = (
            _read_json(folder / "config.json").get("max_position_embeddings"),
            _read_json(folder / "tokenizer_config.json").get("model_max_length"),
        )
        # A tokenizer that has no limit says 1e30.
        self.context_tokens: int = next(
            (n for n in limits if n and n < 2**31), _DEFAULT_CONTEXT_TOKENS
        )

    def generate(self, request: Request, emit: Callable[[str], None], cancelled: Event) -> Finish:
        prompt = [self._tokenizer.id_to_token(token) or "" for token in self.token_ids(request)]
        room = self.context_tokens - len(prompt)
        limit = min(request.max_tokens or room, room)
        decoder = DecodeStream(self._tokenizer.encode("a", add_special_tokens=False).ids, True)
        stops = StopFilter(request.parameters.get("stop", ()))
        ends = self._defaults.get("eos_token_id")
        ends = [ends] if isinstance(ends, int) else ends
        token_ids: list[int] = []

        def on_token(step: Any) -> bool:
            token_ids.append(step.token_id)
            if text := stops.feed(decoder.step(self._tokenizer, step.token_id) or ""):
                emit(text)
            return stops.stopped or cancelled.is_set()

        (result,) = self._generator.generate_batch(
            [prompt],
            max_length=limit,
            end_token=ends,
            include_prompt_in_result=False,
            callback=on_token,
            **self._sampling(request),
        )
        if held := stops.flush():
            emit(held)
        ran_out = len(result.sequences_ids[0]) >= limit and not stops.stopped
        return Finish(["length" if ran_out else "stop"], Usage(len(prompt), len(token_ids)))

    def token_ids(self, request: Request) -> list[int]:
        raw = isinstance(request.prompt, str)
        text = str(request.prompt) if raw else self._template.render(request.messages)
        text += request.reply_so_far
        if len(text) < self.context_tokens * _MAX_CHARS_A_TOKEN:
            # Unlike `encode`, this releases the GIL.
            (encoding,) = self._tokenizer.encode_batch([text], add_special_tokens=raw)
            if not encoding.ids:
                raise InvalidRequest("the prompt has no tokens", field="prompt")
            if len(encoding.ids) < self.context_tokens:
                return list(encoding.ids)
        raise ContextTooLong(
            f"the prompt does not fit the model's context of {self.context_tokens} tokens",
            field="prompt" if raw else "messages",
        )

    def _sampling(self, request: Request) -> dict[str, Any]:
        chosen = self._defaults | dict(request.parameters)
        temperature, top_p = chosen.get("temperature", 1.0), chosen.get("top_p", 1.0)
        greedy = temperature < 1e-4 or top_p == 0
        top_k = max(0, min(chosen.get("top_k", 0), self._tokenizer.get_vocab_size()))
        return {
            "sampling_topk": 1 if greedy else top_k,
            "sampling_topp": 1.0 if greedy else top_p,
            "sampling_temperature": 1.0 if greedy else temperature,
            "repetition_penalty": chosen.get("repetition_penalty", 1.0),
        }


def _read_json(path: Path) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(path.read_bytes()) if path.exists() else {}
    return fields
