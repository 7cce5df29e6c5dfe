"""The scheduler's main constants. docs/scheduling.md explains the policy that they belong to.

`python -m benchmarks.ablations` shows the effect of changing most of them.
"""

from typing import NamedTuple

# ---- Prices. Their unit is one missed target of the request's own class.

# What a miss in a more urgent class counts as.
URGENT_WEIGHT = 10.0
# The cost of waiting when no endpoint will be free soon. It grows without limit as the request
# nears its longest wait.
WAIT_PRICE = 0.3
# A wait for room is taken to last this many times its estimate, since others may take the room.
WAIT_OVERRUN = 2.0
# Harm to a request's own class counts for nothing once this share of streams fall behind anyway.
FUTILE_SHARE = 0.5
# The cost of a delay as long as the class's target, whether in the gateway or on an engine.
TIME_PRICE = 0.01
SPILL_PRICE = 0.03
# For the delay that a prefill passes on to later prompts, where engines can split a request.
CONGESTION_PRICE = TIME_PRICE
# For a backend at its highest heat. At half of that, a paid spill is cheaper.
HEAT_PRICE = 0.1
# The cost of the most expensive candidate's dollars. The others pay in proportion.
DOLLARS_PRICE = 0.01
# For a provider's rate limit that is nearly used up. It is free while half is left.
RATE_LIMIT_PRICE = 0.6
PREEMPTION_PRICE = 0.01
# For evicting a whole session that is in use, on an engine that spends all its time on prefills.
EVICTION_PRICE = 20.0
# For a long prompt on an engine whose memory is full of sessions.
FULLNESS_PRICE = 0.1
# For trying one more slot than an engine is believed to have. The odds of a miss are taken as even.
UNSURE_SLOT_PRICE = 0.5
# For more sequences than an engine in slow start should run yet.
COLD_ENGINE_PRICE = 0.5
# For work with no deadline that would queue behind more prefills than `BACKLOG_SHARE` allows.
BACKLOG_PRICE = 1.0

# ---- Room for more urgent work, in shares of that work's targets.

# The prefills that a request may queue behind, as a share of `ttft`.
BACKLOG_SHARE = 0.2
# Stands in for the `ttft` of a class that has none. A backlog of a fifth of this keeps an engine
# busy.
BULK_TTFT_S = 2.5
# The slack that a prefill must leave each stream, as a share of `ttft`, so that an urgent prefill
# can start.
SLACK_SHARE = 0.7
# How slow less urgent work may make a step, as a share of `tpot`.
STEP_SHARE = 0.8
# The share of each per-minute limit that less urgent work must leave unused.
LOWER_CLASS_RESERVE = 0.5
# How many bulk requests may run on an engine that is full of sessions, since slow steps delay the
# sessions' turns.
BULK_BESIDE_SESSIONS = 21
# How often one request may be preempted.
MAX_PREEMPTIONS = 2
# Margins widen until only this share of first tokens, and of gaps between turns, exceed them.
OVERRUN_SHARE = 0.03
# How many waiting requests with a target may pass one that cannot start.
LOOKAHEAD = 8
# The tokens of bulk work that an engine is asked to send together.
STREAM_INTERVAL = 32

# ---- Priors, which matter for an endpoint's first few requests.


class Prior(NamedTuple):
    latency_s: float
    prefill_s_per_token: float
    step_s: float
    step_s_per_sequence: float
    step_s_per_context_token: float


# Between the published figures for small and large models. Any other hardware starts as a GPU.
PRIORS = {
    "gpu": Prior(0.01, 1 / 15_000, 0.015, 80e-6, 20e-9),
    "lpu": Prior(0.1, 1 / 20_000, 0.003, 10e-6, 1e-9),
    "cpu": Prior(0.02, 1 / 500, 0.03, 5e-3, 1e-6),
}
# The tokens that an engine prefills in one step. vLLM's defaults are 2,048 and 8,192.
CHUNK_TOKENS = 4096
# About the mean reply in public chat traces, and what is reserved for one with no `max_tokens`.
USUAL_REPLY_TOKENS, ASSUMED_MAX_TOKENS = 256.0, 4096

# ---- Learning. tests/scheduling/test_learning.py holds these to leaving a wrong prior within a few
# samples, ignoring one outlier, and following a change.

# The weight of a new sample in a running mean or quantile.
SMOOTHING = 0.05
# How far, as a share of itself, a fitted weight may wander from one sample to the next.
DRIFT = 0.02
# This many samples in a row, each as many standard deviations out, mean that something changed.
OUTLIERS = 3
# Speed is measured over at least this long, so that a late read blurs only the two ends.
WINDOW_S = 0.5
# Ranks step together once a prefill on one is seen to hold up another by this share of its time.
LOCKSTEP_SHARE = 0.35
# A time is known to this share of itself, plus this much for the event loop and the network.
NOISE_SHARE, NOISE_S = 0.1, 0.02

# ---- Limits.

# The longest waits: for KV memory (proxies close a silent call at 60 s), for a paused engine, and
# in a queue with no target that has stopped moving.
MAX_MEMORY_WAIT_S, MAX_RESUME_WAIT_S, MAX_STANDSTILL_S = 50.0, 600.0, 20.0
# The limits on each class's queue.
MAX_QUEUED, MAX_QUEUED_BYTES = 10_000, 512 << 20
# The most endpoints of one tier that are priced for one decision.
SHORTLIST = 8
# How long a class, tenant or engine's load counts as recent, and how long room is kept for a class.
RECENT_S, HEADROOM_KEPT_S = 30.0, 300.0
# How long two engines are avoided as a pair, once `OUTLIERS` of their splits have failed in a row.
FAILING_PAIR_S = 10.0
# Running requests may fill this share of an engine's memory, since their replies grow.
KV_CEILING = 0.92
# With a host tier, an evicted request only needs a reload. So a few more requests may wait in the
# engine, already tokenized, until memory is free.
KV_CEILING_WITH_HOST = 1.2
# A prompt is followed as a session, and may wait for memory, from this size.
MIN_SESSION_TOKENS = 1024
# Sessions take about 400 bytes each, and cached blocks 200. No provider caches for over an hour.
MAX_SESSIONS, SESSION_KEPT_S, MAX_BLOCKS = 100_000, 3600.0, 1_000_000
# Room opens as streams get ahead of their deadlines, which no event announces. So a queue is looked
# at again after a time within these bounds.
TICK_S, MAX_REST_S = 0.01, 0.1
