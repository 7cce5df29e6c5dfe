"""Decodes the KV events that vLLM and SGLang publish. Token ids are skipped, and never kept."""

import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

import msgspec
from msgspec import Struct

from laneway.adapter import CacheEvent

_KINDS: dict[str, Literal["stored", "removed", "cleared"]] = {
    "BlockStored": "stored",
    "BlockRemoved": "removed",
    "AllBlocksCleared": "cleared",
}
# The media of the device and of host memory. A disk or a remote store is not followed.
_IS_HOST = {None: False, "GPU": False, "CPU": True, "CPU_PINNED": True}
# The other kinds, such as a sliding window, give their blocks up while a prompt is still cached.
_FULL_ATTENTION = frozenset({None, "full_attention", "mla_attention", "sink_full_attention"})
_TAG = re.compile(r"laneway-([0-9a-f]{1,16})")
MAX_BLOCK_TOKENS = 1 << 20
# The events of a batch that are handled at a stretch, which takes about a millisecond.
PIECE_EVENTS = 500

_Hash = int | Annotated[bytes, msgspec.Meta(max_length=64)]


def session_id(tag: int) -> str:
    """Spells a request's tag as the session id that an engine repeats in its events."""
    return f"laneway-{tag:x}"


class _Event(Struct, gc=False):
    """Any event, as a map. Current versions send these."""

    type: str
    block_hashes: list[_Hash] = []
    parent_block_hash: _Hash | None = None
    block_size: int = 0
    medium: str | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None
    session_id: str | None = None
    locality: str | None = None
    ownership: str | None = None


class _Array(Struct, array_like=True, gc=False):
    """An event as older versions send it."""


class _StoredArray(_Array, tag="BlockStored"):
    hashes: list[_Hash]
    parent: _Hash | None
    token_ids: msgspec.Raw
    block_size: int
    lora_id: msgspec.Raw = msgspec.Raw()
    medium: str | None = None
    lora_name: msgspec.Raw = msgspec.Raw()
    extra_keys: msgspec.Raw = msgspec.Raw()
    group: int | None = None
    kind: str | None = None

    def as_map(self) -> _Event:
        fields = self.hashes, self.parent, self.block_size, self.medium, self.group, self.kind
        return _Event("BlockStored", *fields)


class _RemovedArray(_Array, tag="BlockRemoved"):
    hashes: list[_Hash]
    medium: str | None = None
    group: int | None = None

    def as_map(self) -> _Event:
        return _Event("BlockRemoved", self.hashes, medium=self.medium, group_idx=self.group)


class _ClearedArray(_Array, tag="AllBlocksCleared"):
    def as_map(self) -> _Event:
        return _Event("AllBlocksCleared")


_AnyArray = _StoredArray | _RemovedArray | _ClearedArray


class _Maps(Struct, array_like=True):
    time: float
    events: list[_Event]


class _Arrays(Struct, array_like=True):
    time: float
    events: list[_AnyArray]


_decode_maps = msgspec.msgpack.Decoder(_Maps).decode
_decode_arrays = msgspec.msgpack.Decoder(_Arrays).decode


class EventDecoder:
    """Reads the batches of one rank."""

    def __init__(self) -> None:
        #: A hybrid model reports each block once for each group of layers. One group is followed.
        self._group: int | None = None

    def decode(self, payload: bytes) -> Iterator[list[CacheEvent]]:
        """Returns a batch in pieces, or raises `ValueError` or `RecursionError` at once."""
        events: list[_Event] | list[_AnyArray]
        try:
            events = _decode_maps(payload).events
        except msgspec.ValidationError:
            events = _decode_arrays(payload).events
        starts = range(0, len(events), PIECE_EVENTS)
        return (self._convert(events[start : start + PIECE_EVENTS]) for start in starts)

    def _convert(self, events: Iterable[_Event | _AnyArray]) -> list[CacheEvent]:
        into: list[CacheEvent] = []
        for given in events:
            event = given if isinstance(given, _Event) else given.as_map()
            kind, on_host = _KINDS.get(event.type), _IS_HOST.get(event.medium)
            if not kind or on_host is None or event.ownership or event.locality == "REMOTE":
                continue
            if kind == "cleared":
                into.append(CacheEvent(kind))
                continue
            is_new = kind == "stored" and not on_host
            if is_new and self._group is None and event.kv_cache_spec_kind in _FULL_ATTENTION:
                self._group = event.group_idx or 0
            if event.group_idx is not None and event.group_idx != self._group:
                continue
            if is_new:
                into.append(_stored(event))
            elif into and (last := into[-1]).kind == kind and last.on_host is on_host:
                last.hashes += event.block_hashes  # These come one for each block.
            else:
                into.append(CacheEvent(kind, event.block_hashes, on_host))
        return into


def _stored(event: _Event) -> CacheEvent:
    tag = _TAG.fullmatch(event.session_id or "")
    return CacheEvent(
        "stored",
        event.block_hashes,
        block_tokens=min(max(0, event.block_size), MAX_BLOCK_TOKENS),
        begins_prompt=event.parent_block_hash is None,
        tag=int(tag[1], 16) if tag else None,
    )
