"""The series that are read from their owners at each scrape, so that they cannot drift."""

from collections.abc import Callable, Iterator, Mapping

from laneway.telemetry.series import header, label_text
from laneway.telemetry.snapshot import BackendView, ClassView, Snapshot

_OF_BACKENDS: tuple[tuple[str, str, Callable[[BackendView], float | None]], ...] = (
    (
        "backend_up",
        "This is 1 while a backend is up, and 0 while it is down.",
        lambda b: {"up": 1, "down": 0}.get(b.state),
    ),
    (
        "inflight_requests",
        "This is the number of requests running on a backend.",
        lambda b: b.inflight,
    ),
    (
        "backend_hourly_price_dollars",
        "This is a backend's configured price in dollars per hour.",
        lambda b: b.dollars_per_hour,
    ),
    (
        "backend_budget_left_ratio",
        "This is the share left of a backend's most depleted rate limit or cap.",
        lambda b: b.budget_left,
    ),
    (
        "backend_prediction_error_ratio",
        "This is the recent mean relative error of a backend's predicted time to first token.",
        lambda b: b.prediction_error,
    ),
    (
        "backend_kv_cache_tokens",
        "This is the size of a backend's KV memory in tokens.",
        lambda b: b.kv_tokens,
    ),
    (
        "backend_host_cache_tokens",
        "This is the size of a backend's cache in host memory, in tokens.",
        lambda b: b.host_tokens,
    ),
    ("backend_ranks", "This is a backend's number of data-parallel ranks.", lambda b: b.ranks),
    (
        "backend_ranks_up",
        "This is the number of a backend's ranks that are up.",
        lambda b: b.ranks_up,
    ),
    (
        "backend_prompt_tokens_total",
        "This is an engine's own count of prompt tokens, from all its clients.",
        lambda b: b.prompt_tokens,
    ),
    (
        "backend_kv_events_total",
        "This counts the KV events read from an engine, with a run of removals counted once.",
        lambda b: b.kv_events,
    ),
    (
        "backend_resident_sessions",
        "This is the number of active sessions in a backend's KV memory.",
        lambda b: b.resident_sessions,
    ),
    (
        "backend_resident_tokens",
        "This is the size of a backend's active sessions, with a shared prefix counted once.",
        lambda b: b.resident_tokens,
    ),
    (
        "backend_temperature_celsius",
        "This is the temperature of a backend's hottest GPU.",
        lambda b: b.celsius,
    ),
    (
        "backend_heat_ratio",
        "This is the share of bulk work withheld from a backend to cool it.",
        lambda b: b.heat,
    ),
)
_OF_CLASSES: tuple[tuple[str, str, Callable[[ClassView], float | None]], ...] = (
    ("queued_requests", "This is the number of requests in a class's queue.", lambda c: c.queued),
    (
        "waiting_sessions",
        "This is the number of queued requests that are waiting for KV memory.",
        lambda c: c.waiting_sessions,
    ),
    (
        "ttft_target_seconds",
        "This is a class's target for the time to the first token.",
        lambda c: c.ttft_s,
    ),
    (
        "tpot_target_seconds",
        "This is a class's target for the time per token after the first.",
        lambda c: c.tpot_s,
    ),
)


_OF_THE_PROCESS = {
    "virtual_memory_bytes": "This is the gateway's virtual memory size in bytes.",
    "resident_memory_bytes": "This is the gateway's resident memory size in bytes.",
    "start_time_seconds": "This is the Unix time at which the gateway started.",
    "cpu_seconds_total": "This counts the gateway's user and system CPU time in seconds.",
    "open_fds": "This is the number of file descriptors that the gateway has open.",
    "max_fds": "This is the most file descriptors that the gateway may have open.",
}


def gauge_lines(now: Snapshot) -> Iterator[str]:
    for name, description, read in _OF_BACKENDS:
        yield from _by("backend", name, description, {b.name: read(b) for b in now.backends})
    yield header(
        "laneway_backend_info",
        "gauge",
        "This is always 1, and its labels give a backend's hardware.",
    )
    for each in now.backends:
        labels = label_text([("backend", each.name), ("hardware", each.hardware)])
        yield f"laneway_backend_info{labels} 1.0\n"
    yield _header(
        name := "laneway_backend_cached_tokens_total",
        "This is an engine's own count of cached prompt tokens, by cache tier.",
    )
    for each in now.backends:
        for tier, tokens in each.cached_tokens.items():
            yield f"{name}{label_text([('backend', each.name), ('tier', tier)])} {float(tokens)}\n"
    energy = {each.name: each.energy_joules for each in now.backends}
    yield from _by(
        "backend",
        "backend_energy_joules_total",
        "This counts the energy that a backend's GPUs have used.",
        energy,
    )
    for name, description, of_class in _OF_CLASSES:
        yield from _by("class", name, description, {c.name: of_class(c) for c in now.classes})
    jobs, replicas = now.jobs, now.replicas
    yield from _by(
        "tenant",
        "tenant_budget_left_ratio",
        "This is the share left of a tenant's most depleted limit.",
        now.tenant_budgets,
    )
    yield _header(
        name := "laneway_tenant_cap_left_ratio", "This is the share left of one of a tenant's caps."
    )
    for cap in now.tenant_caps:
        if cap.size:  # A cap of 0 is a ban, and not a budget that is running out.
            labels = label_text([("tenant", cap.tenant), ("limit", cap.limit)])
            yield f"{name}{labels} {cap.left / cap.size}\n"
    yield from _by(
        "state",
        "active_jobs",
        "This is the number of jobs that have not ended, over all replicas.",
        jobs.by_state,
    )
    yield from _by(
        "pool",
        "backends_wanted",
        "This is the number of backends that a pool should have.",
        now.backends_wanted,
    )
    for name, description, value in (
        (
            "job_lines_left",
            "This is the number of job lines with no result yet, over all replicas.",
            jobs.lines_left,
        ),
        (
            "jobs_at_risk",
            "This is the number of this replica's jobs that may not finish in time.",
            jobs.at_risk,
        ),
        ("job_storage_up", "This is 0 while jobs are waiting for their storage.", jobs.storage_up),
        (
            "spending_storage_up",
            "This is 0 while spending against caps cannot be stored.",
            now.spending_is_stored,
        ),
        (
            "admin_storage_up",
            "This is 0 while usage cannot be stored, or keys and drains cannot be read.",
            now.admin_storage_up,
        ),
        ("issuer_up", "This is 0 while the keys that sign JWTs cannot be fetched.", now.issuer_up),
        (
            "request_memory_ratio",
            "This is the share in use of the memory that requests may take.",
            now.memory_share,
        ),
        (
            "config_current",
            "This is 0 while the configuration file has a rejected change.",
            now.config_is_current,
        ),
        (
            "coordination_up",
            "This is 0 while this replica cannot reach the coordination store.",
            replicas and min(1, replicas),
        ),
        (
            "replicas",
            "This is the number of replicas that this replica hears from, including itself.",
            1 if replicas == 0 else replicas,
        ),
        ("workers", "This is the number of worker processes that are serving.", now.workers),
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
