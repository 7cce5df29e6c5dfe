"""The contract between the gateway and a backend's adapter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol

from msgspec import Struct

from laneway.core.events import (
    CacheEvent,
    Delta,
    Embeddings,
    Finish,
    Load,
    Ranking,
    RateLimit,
    Tokens,
    Usage,
)
from laneway.core.parameters import OPERATION_FEATURES
from laneway.core.request import Request
from laneway.core.settings import BackendSettings, ModelSettings

#: A prefill adapter calls this with the fields that the decode engine needs to fetch the KV cache.
#: The gateway then sends the request to the decode engine.
HandOver = Callable[[Mapping[str, Any]], None]


class Capabilities(Struct, frozen=True, kw_only=True):
    """The `Request.features` that a backend supports for one model.

    If `only` is set, the backend supports just those features. Otherwise it supports every feature
    that is not in `lacks`, including parameters that Laneway does not know. With `json_object` in
    `lacks`, the backend supports only a `response_format` that has a schema.
    """

    only: frozenset[str] | None = None
    lacks: frozenset[str] = frozenset()
    #: Whether the backend can continue a reply from `Request.reply_so_far`. Requests that need this
    #: have the feature `continue`.
    continues: bool = False
    #: Which of `rerank`, `generate`, `transcription`, `translation` and `speech` the backend
    #: serves. `only` and `lacks` do not apply to these.
    operations: frozenset[str] = frozenset()

    def missing(self, features: frozenset[str]) -> frozenset[str]:
        """Returns the features among `features` that the backend does not support."""
        refused = features & self.lacks
        if self.only is not None:
            refused |= features - self.only
        if "json_object" in self.lacks and "json_schema" not in features:
            refused |= features & {"response_format"}
        refused = refused - OPERATION_FEATURES | (features & OPERATION_FEATURES) - self.operations
        if "continue" in features:
            return refused - {"continue"} if self.continues else refused | {"continue"}
        return refused


def corrected(own: Capabilities, settings: ModelSettings) -> Capabilities:
    """Applies the operator's `supports` and `lacks` to what an adapter claims."""
    supports, lacks = settings.supports, settings.lacks
    return Capabilities(
        only=None if own.only is None else own.only.union(supports),
        lacks=own.lacks.difference(supports).union(lacks),
        continues=(own.continues or "continue" in supports) and "continue" not in lacks,
        operations=own.operations.union(OPERATION_FEATURES.intersection(supports)).difference(
            lacks
        ),
    )


class Status(Struct, frozen=True, kw_only=True):
    """The result of a successful health check."""

    #: The context length of each model in tokens, or None if unknown, by the backend's name for it.
    models: Mapping[str, int | None]
    #: How many requests the backend can run at once, if known.
    slots: int | None = None
    #: The engine's running and waiting requests, including those of other clients.
    load: Load | None = None
    #: The load of each data-parallel rank. An engine with several ranks sets this and not `load`.
    ranks: Sequence[Load] = ()
    #: Whether the engine is healthy but paused or asleep, as during an update of its weights.
    paused: bool = False
    #: Anything that the probe could not confirm. `laneway check --probe` prints it.
    warning: str = ""
    #: Describes the KV cache's layout, such as the engine's version and dtype. A prefill engine and
    #: a decode engine are paired only if their formats match.
    cache_format: str = ""


class Receiver(Protocol):
    """The gateway's callbacks, through which an adapter delivers a reply.

    Call these methods on the event loop, and let their exceptions propagate.
    """

    def deltas(self, deltas: Sequence[Delta], /) -> None:
        """Delivers all the output read so far as one write. Pass at least one delta."""

    def text(self, text: str, parts: int, is_reasoning: bool, /) -> None:
        """Delivers plain text for the first choice, at less cost than `deltas`.

        `parts` is how many of the backend's chunks were joined into `text`. The text must not be
        empty, and `parts` must be at least 1.
        """
        self.deltas([Delta(reasoning=text) if is_reasoning else Delta(text)])

    def not_streamed(self) -> None:
        """Reports that the reply will arrive in one piece. Call it as soon as that is known.

        The gateway then does not mistake the time of the whole reply for a time to first token.
        """
        return

    def prompt_counted(self, usage: Usage, /) -> None:
        """Reports the prompt's token counts early, so that an interrupted reply is billed by
        them."""
        return

    def still_working(self) -> None:
        """Reports that the backend sent something other than output, such as a ping."""
        return

    def can_pause(self, pause: Callable[[bool], None], /) -> None:
        """Registers a function by which the gateway applies back pressure.

        `pause(True)` must stop reading the reply, and `pause(False)` must resume. Without this
        function, the gateway buffers what a slow caller has not read, up to its memory limit.
        """
        return

    def rate_limits(self, limits: Sequence[RateLimit], /) -> None:
        """Reports the rate limits that the provider stated in a reply or a refusal."""


class Adapter(ABC):
    """The gateway's client for one configured backend.

    The constructor must do no I/O. It may raise `SetupError`.
    """

    #: The keys that this adapter takes in the configuration file.
    Settings: ClassVar[type[BackendSettings]] = BackendSettings
    #: Whether the adapter implements `load_lora` and `unload_lora`.
    serves_loras: ClassVar[bool] = False

    def __init__(self, settings: BackendSettings) -> None:  # noqa: B027
        """`settings` is an instance of this class's `Settings`."""

    def capabilities(self, model: str) -> Capabilities:
        """Returns the features that the backend supports for a model. The default is plain chat.

        `model` is the backend's name for the model. The gateway caches the answer until the
        `Status.models` that `probe` returns changes.
        """
        return Capabilities(only=frozenset())

    def follow_cache(self, listener: Callable[[int, Sequence[CacheEvent]], None]) -> None:  # noqa: B027
        """Registers a listener for the engine's KV cache events, until the adapter is closed.

        Call `listener(rank, events)` on the event loop. Call it first with an empty list, as soon
        as the engine is known to publish events.
        """

    async def start(self) -> None:  # noqa: B027
        """Loads a model or launches a server, while the gateway serves on its other backends.

        Raising `SetupError` stops the gateway. Until this method returns, the gateway calls no
        other method except `close`.
        """

    @abstractmethod
    async def probe(self) -> Status:
        """Checks the backend's health, or raises `BackendError` with the cause."""

    async def check_models(self) -> None:  # noqa: B027
        """Raises `BackendError` if a configured model cannot be used. It must generate nothing.

        Implement this for a backend that cannot list its models. `laneway check --probe` calls it
        after `probe`.
        """

    @abstractmethod
    async def generate(self, request: Request, receiver: Receiver) -> Finish:
        """Streams one reply into `receiver`. `request.model` is the backend's name for the model.

        Raise `InvalidRequest` if the caller is at fault, and `Overloaded` if the backend has no
        capacity, with `retry_after_s` if waiting helps. For any other failure, raise `BackendError`
        or a subclass such as `Unreachable` or `BadReply`. When this method is cancelled, it must
        stop the engine's work.
        """

    async def prefill(self, request: Request, hand_over: HandOver) -> None:
        """Computes a prompt's KV cache for a decode engine, and returns when that is done.

        Call `hand_over` once, as soon as the request may be sent to the decode engine, which may be
        before or after the prefill. Raise the same errors as `generate`. An adapter that implements
        this method must set `Settings.transfer_protocol`.
        """
        raise NotImplementedError

    async def embed(self, request: Request, receiver: Receiver) -> Embeddings:
        """Embeds each input in the list `request.prompt`, if the backend supports `embeddings`.

        Raise the same errors as `generate`, and give `receiver` no deltas.
        """
        raise NotImplementedError

    async def rerank(self, request: Request, receiver: Receiver) -> Ranking:
        """Scores each document in `request.prompt` against the parameter `query`.

        Raise the same errors as `generate`, and give `receiver` no deltas.
        """
        raise NotImplementedError

    async def transcribe(self, request: Request, receiver: Receiver) -> Finish:
        """Transcribes or translates `request.audio`, and streams the text into `receiver`.

        Put the fields of `verbose_json`, such as `segments`, in the finish's `Extras.reply`. The
        gateway builds every `response_format` from those fields.
        """
        raise NotImplementedError

    async def speak(self, request: Request, receiver: Receiver) -> Finish:
        """Speaks `request.prompt`, and gives `receiver` each `Delta.sound` as it comes."""
        raise NotImplementedError

    async def tokenize(self, request: Request) -> Tokens | None:
        """Tokenizes a prompt with the engine's template. Returns None if the engine cannot."""
        return None

    async def load_lora(self, name: str, path: str) -> None:
        """Loads the PEFT adapter in the folder `path` as the model `name`.

        `probe` must list `name` afterwards. A LoRA adapter that is already loaded is not an error.
        On failure, raise `BackendError` with the cause.
        """
        raise NotImplementedError

    async def unload_lora(self, name: str) -> None:
        """Unloads a LoRA adapter if it is loaded. On failure, raise `BackendError`."""
        raise NotImplementedError

    async def close(self) -> None:  # noqa: B027
        """Releases everything, even if `start` failed or was cancelled."""
