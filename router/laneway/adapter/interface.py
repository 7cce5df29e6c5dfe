"""The contract between the gateway and one backend. It knows nothing of classes or of servers."""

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
from laneway.core.request import Request
from laneway.core.settings import BackendSettings, ModelSettings

_OPERATIONS = frozenset({"rerank", "generate", "transcription", "translation", "speech"})

#: Takes what a decode engine needs in order to receive a prefill, and has that engine called.
HandOver = Callable[[Mapping[str, Any]], None]


class Capabilities(Struct, frozen=True, kw_only=True):
    """Which of `Request.features` a backend honours: those in `only`, or if that is None, any
    that is not in `lacks`, including parameters that Laneway does not know.

    With `json_object` in `lacks`, it honours a `response_format` only if that has a schema.
    """

    only: frozenset[str] | None = None
    lacks: frozenset[str] = frozenset()
    #: Whether it is known to go on from `Request.reply_so_far`, which is the feature `continue`.
    continues: bool = False
    #: Which of `rerank`, `generate` and the three on audio it serves, whatever `only` says.
    operations: frozenset[str] = frozenset()

    def missing(self, features: frozenset[str]) -> frozenset[str]:
        """Those of `features` that the backend would not honour."""
        refused = features & self.lacks
        if self.only is not None:
            refused |= features - self.only
        if "json_object" in self.lacks and "json_schema" not in features:
            refused |= features & {"response_format"}
        refused = refused - _OPERATIONS | (features & _OPERATIONS) - self.operations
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
        operations=own.operations.union(_OPERATIONS.intersection(supports)).difference(lacks),
    )


class Status(Struct, frozen=True, kw_only=True):
    """What a healthy backend says of itself."""

    #: Each model by the backend's own name, with its context length in tokens if known.
    models: Mapping[str, int | None]
    #: How many requests it can work on at once, if it knows.
    slots: int | None = None
    #: Its own count of its work, which reveals other clients.
    load: Load | None = None
    #: In place of `load`, that of each data-parallel rank, if it has several.
    ranks: Sequence[Load] = ()
    #: It has been told to stand still, as for an update of its weights, and is not failing.
    paused: bool = False
    #: What the probe could not confirm, for `laneway check --probe`.
    warning: str = ""
    #: What shapes its KV cache, such as its version. Engines that differ in this are not paired.
    cache_format: str = ""


class Receiver(Protocol):
    """Where an adapter puts a reply. Call it on the event loop; let what it raises propagate."""

    def deltas(self, deltas: Sequence[Delta], /) -> None:
        """Takes all the output that is at hand, which becomes one write. Never empty."""

    def text(self, text: str, parts: int, is_reasoning: bool, /) -> None:
        """A cheaper `deltas` for nothing but text of the first choice, joined from several parts.

        Neither is ever empty or zero.
        """
        self.deltas([Delta(reasoning=text) if is_reasoning else Delta(text)])

    def not_streamed(self) -> None:
        """Tells that the reply will come whole, so that its time is not taken for a first token's.

        Call it as soon as that is known.
        """
        return

    def prompt_counted(self, usage: Usage, /) -> None:
        """Takes the prompt's counts, if they come early. A reply cut short is billed by them."""
        return

    def still_working(self) -> None:
        """Tells that the backend has sent something that is not output, such as a ping."""
        return

    def can_pause(self, pause: Callable[[bool], None], /) -> None:
        """Takes a function that stops the reading of the reply, or with false, starts it again.

        Without one, what a slow caller has not read is kept in memory, as far as there is room.
        """
        return

    def rate_limits(self, limits: Sequence[RateLimit], /) -> None:
        """Takes what the provider said of its rate limits, in a reply or a refusal."""


class Adapter(ABC):
    """One configured backend. The constructor may raise `SetupError`, and does no I/O."""

    #: The keys that this adapter takes in the configuration file.
    Settings: ClassVar[type[BackendSettings]] = BackendSettings
    #: Whether it implements `load_lora` and `unload_lora`.
    serves_loras: ClassVar[bool] = False

    def __init__(self, settings: BackendSettings) -> None:  # noqa: B027
        """`settings` is an instance of this class's `Settings`."""

    def capabilities(self, model: str) -> Capabilities:
        """What it honours for a model, by the backend's name for it. By default, plain chat.

        The answer may change only with the `Status.models` that `probe` returns.
        """
        return Capabilities(only=frozenset())

    def follow_cache(self, listener: Callable[[int, Sequence[CacheEvent]], None]) -> None:  # noqa: B027
        """Takes a function for the engine's cache events, by rank, until the adapter is closed.

        Call it on the event loop, and first with no events as soon as any are expected.
        """

    async def start(self) -> None:  # noqa: B027
        """Loads or launches what is needed, while the gateway serves on other backends.

        `SetupError` stops the gateway. No other method but `close` is called until this returns.
        """

    @abstractmethod
    async def probe(self) -> Status:
        """Checks the backend's health, or raises `BackendError` with the cause."""

    async def check_models(self) -> None:  # noqa: B027
        """Raises `BackendError` if a model in its settings cannot be used, and generates nothing.

        It is for a backend that lists no models. `laneway check --probe` calls it after `probe`.
        """

    @abstractmethod
    async def generate(self, request: Request, receiver: Receiver) -> Finish:
        """Streams one reply into `receiver`. `request.model` is the backend's name for the model.

        Raises `InvalidRequest` if the caller is at fault, `Overloaded` if the backend has no room
        (with `retry_after_s` if waiting helps), and otherwise `BackendError` or one of its kinds,
        `Unreachable` and `BadReply`. When cancelled, it stops the engine's work.
        """

    async def prefill(self, request: Request, hand_over: HandOver) -> None:
        """Computes a prompt's KV cache for another engine. It needs `Settings.transfer_protocol`.

        Call `hand_over` once, as soon as the decode engine may be sent the request. That may be
        before the prefill or after it. It returns when the prefill is done, and raises as
        `generate` does.
        """
        raise NotImplementedError

    async def embed(self, request: Request, receiver: Receiver) -> Embeddings:
        """Embeds each input in `request.prompt`, a list. For a backend that honours `embeddings`.

        It raises as `generate` does, and gives `receiver` no deltas.
        """
        raise NotImplementedError

    async def rerank(self, request: Request, receiver: Receiver) -> Ranking:
        """Scores each document in `request.prompt` against the parameter `query`, as `embed`."""
        raise NotImplementedError

    async def transcribe(self, request: Request, receiver: Receiver) -> Finish:
        """Transcribes or translates `request.audio`, and gives `receiver` the text, as `generate`.

        The fields of `verbose_json`, such as `segments`, go in the finish's `Extras.reply`.
        The gateway writes each `response_format` from those.
        """
        raise NotImplementedError

    async def speak(self, request: Request, receiver: Receiver) -> Finish:
        """Speaks `request.prompt`, and gives `receiver` each `Delta.sound` as it comes."""
        raise NotImplementedError

    async def tokenize(self, request: Request) -> Tokens | None:
        """Reads a prompt with the engine's own template and tokenizer. None if it has none."""
        return None

    async def load_lora(self, name: str, path: str) -> None:
        """Serves the PEFT adapter in the folder `path` as the model `name`, which `probe` must then
        list. It may be there already. Raises `BackendError` with the cause."""
        raise NotImplementedError

    async def unload_lora(self, name: str) -> None:
        """It may be gone already. Raises `BackendError` with the cause."""
        raise NotImplementedError

    async def close(self) -> None:  # noqa: B027
        """Releases everything, even if `start` failed or was cancelled."""
