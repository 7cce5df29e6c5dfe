"""Every number by which the scheduler is tuned, with its evidence.

"Without it" is from `python -m benchmarks.ablations`, on emulated devices: the worst change over a
dozen simulations, in points of the share on target or in bulk throughput. Changes under a point,
or under 5%, are within the noise between seeds. A number with no figure has only its reason.
"""

from typing import NamedTuple

# ---- Priors. They matter for a deployment's first few requests only.


class Prior(NamedTuple):
    latency_s: float
    prefill_tokens_per_s: float
    #: A decoding step's base, and its time for each sequence and for each context token.
    step: tuple[float, float, float]


# Between the published figures for small and large models.
PRIORS = {
    "gpu": Prior(0.01, 15_000, (0.015, 80e-6, 20e-9)),
    "tpu": Prior(0.01, 15_000, (0.015, 100e-6, 20e-9)),
    "lpu": Prior(0.1, 20_000, (0.003, 10e-6, 1e-9)),
    "cpu": Prior(0.02, 500, (0.03, 5e-3, 1e-6)),
}
OTHER_PRIOR = PRIORS["gpu"]
# A provider is at least a round trip over the internet away.
PROVIDER_LATENCY_S = 0.1
# What a cached token costs beside a new one. An engine is taken to cache prefixes, and a provider
# not to, until they show otherwise.
ENGINE_CACHED_SHARE, PROVIDER_CACHED_SHARE = 0.03, 1.0
# The context behind which attention doubles a token's prefill. In NVIDIA's measurements of vLLM's
# kernels on H100s, it is about 45,000 tokens for gpt-oss-120b.
ATTENTION_DOUBLES_AT = 50_000
# What a token of another prompt costs at a provider, which has several devices.
QUEUED_TOKEN_SHARE = 0.25
# Between the median errors measured on modelled devices and on a real engine.
PRIOR_ERROR = 0.15
# A chat template's tokens, and those of English text.
TEMPLATE_TOKENS, TOKENS_A_BYTE = 8.0, 0.25
# About the mean reply in public chat traces.
USUAL_REPLY_TOKENS = 256.0
# The tokens that an engine prefills in one step, until its streams' pauses show how many it does.
PRIOR_CHUNK_TOKENS = 2048
# The size taken for each prompt that another client has waiting.
FOREIGN_PROMPT_TOKENS = 1024
# vLLM's largest and usual defaults for sequences, and the KV cache of a 70B model on four H100s.
UNKNOWN_SLOTS, USUAL_SLOTS, USUAL_CACHE_TOKENS = 1024, 256, 400_000

# ---- Learning. tests/scheduling/test_learning.py holds these to leaving a wrong prior within a few
# samples, ignoring one outlier, and following a change within fifteen.

# How far, as a share of itself, a weight may wander from one sample to the next.
DRIFT = 0.02
# This many samples in a row, each this far out, mean that the backend has changed.
OUTLIERS_THAT_MEAN_CHANGE, OUTLIER_SIGMAS = 3, 3.0
# How far it is then rescaled. A prior knows neither the model nor the machine: on a CPU, it was
# 25 times wrong.
MAX_RESCALE, MAX_FIRST_RESCALE, FIRST_SAMPLES = 4.0, 1000.0, 3
# As shares of its prior: the least that a weight can be, and the least scale of its drift.
MIN_WEIGHT_SHARE, MIN_DRIFT_SHARE = 0.01, 0.1
# What another replica's fit is worth, and how many samples make one worth passing on.
ADOPTED_SAMPLES, ADOPTED_UNCERTAINTY, TRAINED_SAMPLES = 5, 0.2, 20
# A deployment's TTFTs are fitted up to this rate, which a busy GPU does not reach. Each fit takes
# a tenth of a request's CPU, and more of them teach nothing.
MAX_SAMPLES_A_SECOND = 50
# The weight of a new sample in a running mean. Tokens a delta vary less, and can follow faster.
SMOOTHING, DELTA_SMOOTHING = 0.05, 0.1
# The standard deviation of a TTFT: a share of it, from the mean error (times 1.25 for a normal
# distribution), plus the event loop's jitter.
MIN_TTFT_NOISE, TTFT_NOISE_AN_ERROR, TTFT_NOISE_S = 0.1, 1.25, 0.01
# The same for one step, and for a prompt's tokens given its bytes.
STEP_NOISE, STEP_NOISE_S, PROMPT_SIZE_NOISE = 0.05, 0.004, 0.1
# Errors are shares of the prediction plus this, or the shortest prompts would dominate them.
ERROR_FLOOR_S = 0.05
# Fewer deltas than these say little of tokens a delta, or of a step's time.
MIN_DELTAS_SAMPLED, MIN_GAPS_SAMPLED = 8, 4
# Up to this many tokens a delta, the excess is taken for end tokens, and deltas count as tokens.
MERGED_DELTAS = 1.2
# Bulk work lets an engine's prefills drain this often, so that its steps can be timed.
# Without it: -1.2 points.
RESAMPLE_STEPS_S = 2.0
# A stream's pause shows a chunk if it is this many steps long, and this share of the longest.
CHUNK_PAUSE_STEPS, WHOLE_CHUNK_SHARE, CHUNK_SMOOTHING = 2.0, 0.4, 0.3
# A review goes over every stream on a backend. In this long, each has only a few more tokens.
REVIEW_EVERY_S = 0.1
# A prompt that one sent this much later has overtaken is stuck, and is in nobody's way. Otherwise
# one lost request would make its backend look overdue until its timeout.
OVERTAKEN_S = 1.0
# A provider is behind only if the middle one of at least this many prompts is.
PROVIDER_QUORUM = 3
# An idle deployment that is thought this many times slower than its prior, for a prompt of this
# size, is tried afresh: at first after 10 s, and at last after 40 s.
SLOW_FOR_ITS_KIND, TYPICAL_PROMPT_TOKENS = 2.0, 1000
FIRST_RESET_AFTER_S, MAX_RESET_AFTER_S = 10.0, 40.0

# ---- Capacity.

# An engine is out of slots if a prompt waits for this many steps more than it could need with the
# smallest chunk in use (llama.cpp's), while streams keep within this much of their pace.
SKIPPED_STEPS, SMALLEST_CHUNK_TOKENS, USUAL_PACE = 5, 512, 1.5
# Learned slots are tried this many higher, at these intervals, in case the figure is too low.
PROBED_SLOTS, MIN_PROBE_GAP_S, MAX_PROBE_GAP_S = 2, 5.0, 120.0
# Replies grow, so past this share of its KV cache an engine starts to evict running sequences.
KV_CEILING = 0.92
# Below this share in use, rounding to blocks hides a cache's size. A small figure then grows by
# this much at each scrape, in case it was wrong.
TELLING_KV_USAGE, CACHE_REGROWTH = 0.2, 1.5
# An engine's first requests compile kernels and fill caches. Doubling each second reaches 1,024.
COLD_SLOTS, SLOW_START_S = 4, 8.0

# ---- Deadlines.

# A prediction must clear its deadline by this many mean errors. Without it: -2.5 points.
MARGIN_ERRORS = 2.0
# A time is added to that margin, which follows the errors observed until only this share of first
# tokens overrun it. It moves by a share of itself, or at least by this much.
OVERRUN_SHARE, OVERRUN_STEP_SHARE, OVERRUN_STEP_S = 0.03, 0.2, 0.01
# Running streams must be left this share of that margin. Without it: -3.6 points.
STREAM_MARGIN_SHARE = 0.5
# The most of its `tpot` that a step may take, or a stream could never earn back a stall.
PACE_SHARE = 0.9
# A stream is not given up as late for less than this. Without it: -1.6 points.
LATE_TOLERANCE_S = 0.02
# The most slack that one step of a prefill earns a stream. With none: -1.3 points.
MAX_EARNED_A_STEP_S = 1.0
# On an engine that is too slow for a class at any load, these multiples of its best step stand for
# the class's `tpot` and for bulk work's limit. Otherwise it would do no bulk work at all.
SLOW_ENGINE_PACE, SLOW_ENGINE_STEP = 2.5, 1.5
# A first token is overdue, and may be hedged, past this many mean errors and this long.
OVERDUE_ERRORS, OVERDUE_GRACE_S = 4.0, 0.15
# With this long to spare, a request waits for a preferred or cheaper backend.
WAIT_FOR_BETTER_S = 1.0

# ---- Bulk work. It leaves headroom for a more urgent class, in shares of that class's targets.

# For this long after that class's last request, which spans the gaps between bursts.
HEADROOM_KEPT_S = 300.0
# The slack that it leaves each stream, so that a spill can land. Without it: -19.8 points.
SLACK_SHARE = 0.7
# The prefill backlog that it may join. Without it nothing changes where all of it can be preempted,
# but a late request or a class that is not preemptible could queue without limit.
BACKLOG_SHARE = 0.2
# How long it may make a step that it shares with other prompts. Without it: -1.5 points.
SHARED_STEP_SHARE = 0.5
# How slow it may make a step. It binds only where long replies fill an engine.
STEP_SHARE = 0.8
# The backlog that it may join where no class wants headroom: enough never to leave a step idle.
UNGUARDED_BACKLOG_S = 0.5
# A queue that has not moved for this long sends its first request, whatever that delays.
STARVED_S = 20.0
# How soon the tokens served are forgotten, for `min_share`.
SHARE_HALF_LIFE_S = 30.0
# How often one request may be preempted. Without preemption: -2.1 points.
MAX_PREEMPTIONS = 2
# One newcomer preempts at most this many of the newest leases, which bounds a decision's cost.
MAX_VICTIMS, VICTIMS_AMONG = 8, 256

# ---- Budgets.

# A provider's rate limit is the fleet's burst buffer. It grows dearer between these shares of it.
# Without that: -8.2 points.
AMPLE_SHARE, SCARCE_SHARE = 0.5, 0.1
# Lower classes leave this share of each limit a minute. Without it: -20.9 points.
LOWER_CLASS_RESERVE = 0.5
# Of a limit an hour or a day, they leave this much of that share, since a burst is short.
LONG_WINDOW_RESERVE = 0.25
# A request that is too large to leave the reserve waits for this share, which a bucket does reach.
NEARLY_UNUSED = 0.98
# With no `max_tokens`, this many are set aside under a cap until the true count is known.
ASSUMED_MAX_TOKENS = 4096
# No text has tokens this long on average, so such deltas hold several each.
MERGED_BYTES_A_TOKEN = 12
# Usage past these teaches nothing: tokens for each byte of a prompt, and in a delta.
MAX_TOKENS_A_BYTE, MAX_TEMPLATE_TOKENS, MAX_TOKENS_A_DELTA = 2, 4096, 256
# A cap's window is counted in this many slices. Replicas of every version must agree on it.
CAP_SLICES = 120
# A cap that only reservations fill is tried again after this long, since most use less.
RESERVED_RETRY_S = 1.0

# ---- Heat. None of these has been tried on a hot GPU.

# From this heat on, work with a target goes to any cooler backend that can keep it.
AVOIDED_HEAT = 0.5
# The longest rest from bulk work that one prefill earns.
LONGEST_REST_S = 10.0
# The sequences of which a backend gives up a share, if it had fewer when it became hot.
IDLE_HOT_SEQUENCES = 16

# ---- The queue, and the cost of a decision: see benchmarks/decisions.py.

# For each class.
# On a backend that another tenant has used this lately, a tenant leaves one slot free for each
# `HEAVIER_BY` that it holds, up to this share of them all.
TENANT_ACTIVE_S, HEAVIER_BY, SPARE_SLOT_SHARE = 10.0, 4, 1 / 16
# With no `max_wait`, how long a request with a target waits for an engine that is paused.
MAX_WAIT_FOR_RESUME_S = 600.0
MAX_QUEUED, MAX_QUEUED_BYTES = 10_000, 512 << 20
# In tenants' turns, a reply counts as this many tokens, so that tiny prompts are not free.
FAIR_REPLY_TOKENS = 128
# How many requests with a deadline may pass one that cannot start.
LOOKAHEAD = 8
# Of one tier, the most deployments that are quoted, at about 4 us each, and judged, at up to 40.
MAX_QUOTED, MAX_JUDGED = 128, 32
# Of one tier, the best offers that a ticket keeps for its report. Each takes about 750 bytes.
MAX_KEPT_OFFERS = 8
# Room opens as streams get ahead of their deadlines, which no event announces. These are about
# one step, a few steps, and the time between two bulletins.
DEADLINE_TICK_S, BACKFILL_TICK_S, PEER_TICK_S = 0.01, 0.025, 0.005
# The most unanswered prompts, and idle sessions, on one backend that a bulletin lists.
MAX_SHARED_PROMPTS, MAX_SHARED_SESSIONS = 64, 128

# ---- KV memory.

# A block of a prompt is at least this many bytes, and grows with the prompt before it: by an eighth
# up to 4 KB, which is about what an agent's turn adds, and then by a 128th. 250 KB have 77.
MIN_BLOCK_BYTES, USUAL_BLOCK_BYTES, BLOCK_GROWTH, LONG_BLOCK_GROWTH = 512, 4096, 8, 128
# The most cached blocks that are remembered, for the fleet and for one backend: 200 bytes each.
MAX_BLOCKS, MAX_BLOCKS_A_BACKEND = 1_000_000, 50_000
# An engine computes a prompt's last token even if all of it is cached.
MAX_CACHED_SHARE = 0.999
# A TTFT tells a hit from a miss after this many samples, if they differ by this many margins.
TELLING_SAMPLES, TELLING_MARGINS = 5, 3.0
# A miss moves the size this far towards this share of the memory that would have avoided it. Each
# hit lets it grow again, in case the miss had another cause.
MISS_SMOOTHING, MISS_DEPTH_SHARE, SIZE_REGROWTH = 0.25, 0.9, 1.003
# However many misses, an engine is taken to have this share of the size that it states.
LEAST_SIZE_SHARE = 0.5

# ---- Sessions.

# The most that are remembered, at about 400 bytes each, and for how long. Providers keep a cached
# prefix for an hour at most.
MAX_SESSIONS, SESSION_KEPT_S = 100_000, 3600.0
# A shorter prompt takes no memory worth keeping, and is followed only if its session has a name.
MIN_SESSION_TOKENS = 1024
# A turn is kept to its cache, and can be paused, only from this size and this share of a memory.
MIN_PAUSED_TOKENS, LONG_PROMPT_SHARE = 2048, 0.01
# The idle limit is this much more than the gap between turns that only this share exceed.
IDLE_LIMIT_SLACK, GAPS_BEYOND_IDLE_LIMIT = 1.2, 0.05
# Longer gaps are a person's. Memory is not kept for those while other sessions wait.
PRIOR_IDLE_LIMIT_S, MIN_IDLE_LIMIT_S, MAX_IDLE_LIMIT_S = 15.0, 2.0, 30.0
# What is in use may fill this share of a memory. The rest is for replies, and for error.
WORKING_SET_SHARE = 0.97
# The inflow of tokens is averaged over about this long, which spans several swaps.
INFLOW_MEMORY_S = 30.0
# When residents outgrow their limit, the next turn from this share of the earliest is paused.
YIELDING_SHARE = 1 / 3
# A session that comes back to more than this share of its prompt is let in, since that is cheap.
WARM_SHARE = 0.5
# While sessions' prefills take less of an engine's time than this, none waits for it.
IDLE_PREFILL_SHARE = 0.1
# With no `max_wait`: the longest pause, and when its first token is aimed for at the latest. Each
# swap makes a turn late and costs a prefill, so longer is better; but proxies cut a call at 60 s.
MAX_PAUSE_S, MAX_PAUSED_TTFT_S = 41.0, 51.0
# An agent waits for each whole reply, so slower steps cost it turns even within its `tpot`. Lower
# classes may run this many requests on an engine that is full of long sessions, twice as many on
# one that is half full, and so on.
BULK_BESIDE_SESSIONS = 21
# How often paused sessions look for room.
PAUSE_TICK_S = 0.1
# For a long prompt, a full memory counts as this many times its prefill, which evens out memories.
FULLNESS_WEIGHT = 4.0

# ---- Sizing pools.

# The least share of its time that a backend is taken to have for work, however tight the target.
MIN_HEADROOM = 0.2
# A trend is the gap between averages over these times, once it has been watched for a while.
RECENT_S, EARLIER_S, MIN_WATCHED_S = 30.0, 120.0, 10.0
# It is followed to at most this many times the recent rate.
MAX_GROWTH = 2.0
