"""Limits one attempt's reply by its `max_tokens`, its tenant's caps and the gateway's memory."""

import math

from msgspec.structs import astuple, replace

from laneway.core.audio import TOKENS_PER_SECOND, AudioSize
from laneway.core.errors import GatewayError, RunawayReply
from laneway.core.events import Usage
from laneway.core.request import BYTES_A_TOKEN
from laneway.scheduling.state.queued import Lease
from laneway.serving.permits import Permit
from laneway.serving.tenant_budgets import AttemptHold

# A reply's weight is the size of its text plus `DELTA_BYTES` per delta. The first check comes at a
# weight of `FIRST_CHECK_BYTES`.
DELTA_BYTES, FIRST_CHECK_BYTES = 32, 8 << 10
# Some servers do not count reasoning against `max_tokens`, or send a token in pieces.
TOKENS_FACTOR, SPARE_TOKENS = 2, 8192
UNKNOWN_CONTEXT_TOKENS = 1 << 20
MAX_REPLY_BYTES = 64 << 20
MAX_USAGE_TOKENS = 100_000_000
# Text is held as it came, and twice more as it is encoded. A kept delta is an object of its own.
TEXT_COPIES, STREAMED_DELTA_BYTES, KEPT_DELTA_BYTES = 3, 16, 160
# The memory per kept log probability. Extras, mostly numbers, take several times their JSON.
LOGPROB_BYTES, EXTRA_COPIES = 400, 6


class CapReached(GatewayError):
    """Ends a reply with the finish reason `length`, because a cap has run out."""


def check_reply(lease: Lease, permit: Permit, hold: AttemptHold | None, kept_bytes: int) -> int:
    """Raises if a reply must end now, and otherwise returns the weight until the next check.

    `kept_bytes` is the memory that the reply's log probabilities and extras hold.
    """
    queued, deltas = lease.queued, len(lease.arrivals)
    # A piece of speech is not a token, and neither speech nor a transcript can say that it was cut.
    tokens = 0 if queued.audio else lease.reply_tokens
    limit = queued.max_tokens or lease.deployment.context_tokens or UNKNOWN_CONTEXT_TOKENS
    if tokens > TOKENS_FACTOR * limit * queued.choice_count + SPARE_TOKENS:
        raise RunawayReply("its reply went far past max_tokens or the model's context")
    if lease.reply_bytes > MAX_REPLY_BYTES:
        raise RunawayReply(f"its reply is over {MAX_REPLY_BYTES >> 20} MiB")
    delta_bytes = STREAMED_DELTA_BYTES if queued.streaming else KEPT_DELTA_BYTES
    held_bytes = TEXT_COPIES * lease.reply_bytes + delta_bytes * deltas + kept_bytes
    permit.hold("reply", held_bytes)
    if (tokens_left := hold.cover(lease, tokens) if hold else math.inf) <= 0:
        raise CapReached("a cap is spent")
    step = max(FIRST_CHECK_BYTES, (lease.reply_bytes + DELTA_BYTES * deltas) // 8)
    return int(min(step, tokens_left * DELTA_BYTES))


def usage_to_charge(usage: Usage | None, lease: Lease, has_reply: bool) -> Usage | None:
    """Returns a backend's usage, with an estimate for a count that it left out.

    Returns None if there is none that is credible, so that all of it is estimated.
    """
    if not (usage and _is_credible(usage)):
        return None
    if usage.prompt_tokens and usage.completion_tokens:
        return usage
    return replace(
        usage,
        prompt_tokens=usage.prompt_tokens or lease.prompt_tokens,
        completion_tokens=usage.completion_tokens or (lease.reply_tokens if has_reply else 0),
    )


def audio_usage(reported: Usage | None, lease: Lease, size: AudioSize) -> Usage:
    """Fills in what a backend left out. Few count the tokens of audio, and some not its length."""
    usage = reported if reported and _is_credible(reported) else Usage(0, 0)
    seconds = usage.audio_seconds or size.seconds
    prompt_tokens = seconds * TOKENS_PER_SECOND + size.characters / BYTES_A_TOKEN
    reply_tokens = size.most_reply_tokens if size.characters else lease.reply_tokens
    return replace(
        usage,
        prompt_tokens=usage.prompt_tokens or math.ceil(prompt_tokens),
        completion_tokens=usage.completion_tokens or reply_tokens,
        audio_seconds=seconds,
    )


def _is_credible(usage: Usage) -> bool:
    counts: tuple[float, ...] = astuple(usage)
    return 0 <= min(counts) <= max(counts) <= MAX_USAGE_TOKENS
