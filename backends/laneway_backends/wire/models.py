"""Reads a server's list of models, wherever it puts their context lengths."""

from typing import NamedTuple

import msgspec


class _LlamaCppMeta(msgspec.Struct):
    n_ctx: int | None = None


class _Model(msgspec.Struct):
    id: str
    parent: str | None = None
    owned_by: object = None
    max_model_len: int | None = None
    context_window: int | None = None
    context_length: int | None = None
    max_input_tokens: int | None = None
    meta: _LlamaCppMeta | None = None

    def context_tokens(self) -> int | None:
        stated = self.max_model_len or self.context_window or self.context_length
        return stated or self.max_input_tokens or (self.meta.n_ctx if self.meta else None) or None


class _ModelList(msgspec.Struct):
    data: list[_Model] | None


class Listed(NamedTuple):
    #: Each model's context length. A LoRA adapter has its parent's.
    contexts: dict[str, int | None]
    #: Whether the server is an engine that takes a `cache_salt`.
    takes_salt: bool


def read_models(content: bytes | bytearray) -> Listed:
    """Raises `ValueError` if the content is no list of models."""
    given = msgspec.json.decode(content, type=_ModelList | list[_Model], strict=False)
    listed = given if isinstance(given, list) else given.data or []
    own = {model.id: model.context_tokens() for model in listed}
    contexts = {model.id: own[model.id] or own.get(model.parent or "") for model in listed}
    return Listed(contexts, any(model.owned_by in ("vllm", "sglang") for model in listed))
