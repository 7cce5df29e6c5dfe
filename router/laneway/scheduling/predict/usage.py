"""Estimates the tokens and dollars that a request would use. Budgets and costs both rest on it."""

from msgspec.structs import replace

from laneway.core.errors import TooLarge
from laneway.core.request import BYTES_A_TOKEN
from laneway.scheduling import tuning
from laneway.scheduling.state.backend import Deployment
from laneway.scheduling.state.budget import Amount
from laneway.scheduling.state.queued import QueuedRequest

_CACHE_MARKS = frozenset({"cache_control"})


def estimate(
    queued: QueuedRequest, deployment: Deployment, prompt: float, cached: float = 0
) -> Amount:
    choices, price = queued.choice_count, deployment.price
    likely = deployment.reply_tokens(queued.max_tokens) * choices
    most = (queued.max_tokens or tuning.ASSUMED_MAX_TOKENS) * choices
    written = prompt if queued.cache_ttl and not deployment.missing(_CACHE_MARKS) else 0
    amount = Amount(
        requests=1,
        declared_tokens=prompt + (queued.max_tokens or 0) * choices,
        unsure_tokens=max(0, prompt - queued.sure_tokens) if queued.media.size else 0,
        likely_tokens=prompt + likely,
        most_tokens=prompt + most,
        likely_dollars=price.dollars(prompt, likely, cached),
        most_dollars=price.dollars(prompt, most, 0, written, written * (queued.cache_ttl == "1h")),
    )
    if (audio := queued.audio) and (usual := price.audio_dollars(audio, audio.seconds)) is not None:
        dearest = price.audio_dollars(audio, audio.most_seconds) or 0.0
        return replace(amount, likely_dollars=usual, most_dollars=dearest)
    return amount


def too_large(queued: QueuedRequest, limit: str) -> TooLarge:
    """Returns the error for a request that is too large for a limit, however long it waits."""
    if queued.audio:
        return TooLarge(f"the request is larger than {limit}")
    if media_tokens := queued.media.size // BYTES_A_TOKEN:
        limit += f"; its media is estimated at {media_tokens:,} tokens"
    if queued.max_tokens:
        subject = "with its max_tokens, the request is"
    else:
        subject = f"the request and a {tuning.ASSUMED_MAX_TOKENS:,}-token reply are"
        limit += "; set a smaller max_tokens"
    return TooLarge(f"{subject} larger than {limit}", field="max_tokens")
