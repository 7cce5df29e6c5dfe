"""The series that are read from their owners at each scrape, so that they cannot drift."""

from collections.abc import Callable, Iterator, Mapping

from laneway.telemetry.series import header, label_text
from laneway.telemetry.snapshot import BackendView, ClassView, Snapshot

_OF_BACKENDS: tuple[tuple[str, str, Callable[[BackendView], float | None]], ...] = (
    (
        "backend_up",
        "1 while it is given requests.",
        lambda b: {"up": 1, "down": 0}.get(b.state),
    ),
    ("inflight_requests", "Requests running.", lambda b: b.inflight),
    ("backend_hourly_price_dollars", "Its configured price.", lambda b: b.dollars_per_hour),
    ("backend_budget_left_ratio", "Of its emptiest rate limit or cap.", lambda b: b.budget_left),
    (
        "backend_prediction_error_ratio",
        "The recent mean error of TTFT predictions.",
        lambda b: b.prediction_error,
    ),
    ("backend_kv_cache_tokens", "The size of its KV memory.", lambda b: b.kv_tokens),
    ("backend_host_cache_tokens", "The size of its cache in host memory.", lambda b: b.host_tokens),
    ("backend_ranks", "Its data-parallel ranks.", lambda b: b.ranks),
    ("backend_ranks_up", "Its ranks that are given requests.", lambda b: b.ranks_up),
    ("backend_prompt_tokens_total", "Its own count, of all clients.", lambda b: b.prompt_tokens),
    ("backend_kv_events_total", "Runs of blocks that it has reported.", lambda b: b.kv_events),
    (
        "backend_resident_sessions",
        "Those that its KV memory is kept for.",
        lambda b: b.resident_sessions,
    ),
    (
        "backend_resident_tokens",
        "Their prompts, with a shared prefix once.",
        lambda b: b.resident_tokens,
    ),
    ("backend_temperature_celsius", "Of its hottest GPU.", lambda b: b.celsius),
    ("backend_heat_ratio", "The share of bulk work withheld to cool it.", lambda b: b.heat),
)
_OF_CLASSES: tuple[tuple[str, str, Callable[[ClassView], float | None]], ...] = (
    ("queued_requests", "Requests waiting.", lambda c: c.queued),
    ("waiting_sessions", "Queued turns that wait for KV memory.", lambda c: c.waiting_sessions),
    ("ttft_target_seconds", "The target for the first token.", lambda c: c.ttft_s),
    ("tpot_target_seconds", "The target for each further token.", lambda c: c.tpot_s),
)


_OF_THE_PROCESS = {
    "virtual_memory_bytes": "Virtual memory size in bytes.",
    "resident_memory_bytes": "Resident memory size in bytes.",
    "start_time_seconds": "When it started, on the Unix clock.",
    "cpu_seconds_total": "User and system CPU time.",
    "open_fds": "Open file descriptors.",
    "max_fds": "The limit on them.",
}


def gauge_lines(now: Snapshot) -> Iterator[str]:
    for name, description, read in _OF_BACKENDS:
        yield from _by("backend", name, description, {b.name: read(b) for b in now.backends})
    yield header("laneway_backend_info", "gauge", "Always 1.")
    for each in now.backends:
        labels = label_text([("backend", each.name), ("hardware", each.hardware)])
        yield f"laneway_backend_info{labels} 1.0\n"
    yield _header(name := "laneway_backend_cached_tokens_total", "Its own count, by cache tier.")
    for each in now.backends:
        for tier, tokens in each.cached_tokens.items():
            yield f"{name}{label_text([('backend', each.name), ('tier', tier)])} {float(tokens)}\n"
    energy = {each.name: each.energy_joules for each in now.backends}
    yield from _by("backend", "backend_energy_joules_total", "Used by its GPUs.", energy)
    for name, description, of_class in _OF_CLASSES:
        yield from _by("class", name, description, {c.name: of_class(c) for c in now.classes})
    jobs, replicas = now.jobs, now.replicas
    yield from _by(
        "tenant", "tenant_budget_left_ratio", "Of its emptiest limit.", now.tenant_budgets
    )
    yield _header(name := "laneway_tenant_cap_left_ratio", "The unspent share of one of its caps.")
    for cap in now.tenant_caps:
        if cap.size:  # A cap of 0 is a ban, and not a budget that is running out.
            labels = label_text([("tenant", cap.tenant), ("limit", cap.limit)])
            yield f"{name}{labels} {cap.left / cap.size}\n"
    yield from _by(
        "state", "active_jobs", "Jobs that have not ended, over all replicas.", jobs.by_state
    )
    yield from _by("pool", "backends_wanted", "How many a pool should have.", now.backends_wanted)
    for name, description, value in (
        ("job_lines_left", "Lines with no result yet, over all replicas.", jobs.lines_left),
        ("jobs_at_risk", "Jobs that may not end within their window.", jobs.at_risk),
        ("job_storage_up", "0 while jobs are waiting for their storage.", jobs.storage_up),
        ("spending_storage_up", "0 while spending is not stored.", now.spending_is_stored),
        ("admin_storage_up", "0 while usage or keys cannot reach the state.", now.admin_storage_up),
        ("issuer_up", "0 while the signing keys of tokens cannot be fetched.", now.issuer_up),
        ("request_memory_ratio", "In use, of what requests may take.", now.memory_share),
        ("config_current", "0 while the file has a rejected change.", now.config_is_current),
        ("coordination_up", "0 without the store.", replicas and min(1, replicas)),
        ("replicas", "Those that it hears, with itself.", 1 if replicas == 0 else replicas),
        ("workers", "Its processes that are serving.", now.workers),
    ):
        yield _header(f"laneway_{name}", description)
        if value is not None:
            yield f"laneway_{name} {float(value)}\n"
    for name in filter(now.process.__contains__, _OF_THE_PROCESS):
        yield _header(f"process_{name}", _OF_THE_PROCESS[name])
        yield f"process_{name} {now.process[name]}\n"


def _by(
    label: str, name: str, description: str, values: Mapping[str, float | None]
) -> Iterator[str]:
    yield _header(f"laneway_{name}", description)
    for key, value in values.items():
        if value is not None:
            yield f"laneway_{name}{label_text([(label, key)])} {float(value)}\n"


def _header(name: str, description: str) -> str:
    return header(name, "counter" if name.endswith("_total") else "gauge", description)
