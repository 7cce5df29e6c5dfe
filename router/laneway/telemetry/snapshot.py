"""How the gateway stands at one moment, for its gauges and its status page. It has no secrets."""

from msgspec import Struct


class BackendView(Struct, kw_only=True):
    name: str
    hardware: str
    hosted: bool
    #: Its first few, by their public names, and how many it has.
    models: list[str]
    model_count: int
    #: Why it is down. Empty while it is up.
    down_reason: str
    #: `up`, `down`, or why it takes no new request by design.
    state: str
    inflight: int
    dollars_per_hour: float
    #: It is paid for by the token.
    metered: bool
    #: The mean error of its TTFT predictions, as a share of each.
    prediction_error: float
    #: Of its emptiest rate limit or cap, if it has any.
    budget_left: float | None
    #: The size of its KV memory, if that is known; the sessions it is kept for, and their tokens.
    kv_tokens: int | None
    resident_sessions: int
    resident_tokens: int
    #: These are None without a working DCGM exporter.
    celsius: float | None
    heat: float | None
    energy_joules: float | None
    joules_per_token: float | None


class ClassView(Struct, kw_only=True):
    name: str
    priority: int
    ttft_s: float | None
    tpot_s: float | None
    queued: int
    #: Those of them that wait for KV memory.
    waiting_sessions: int


class JobsView(Struct, kw_only=True):
    #: Jobs that have not ended, by state, over all replicas.
    by_state: dict[str, int]
    lines_left: int
    at_risk: int
    storage_up: bool


class Snapshot(Struct, kw_only=True):
    backends: list[BackendView]
    classes: list[ClassView]
    jobs: JobsView
    #: For each tenant that has limits, the share left of the emptiest.
    tenant_budgets: dict[str, float]
    #: False while the file on disk is not the one in use.
    config_is_current: bool
    #: Of the memory that calls may take.
    memory_share: float = 0.0
    spending_is_stored: bool = True
    admin_storage_up: bool = True
    #: How many backends each pool should have.
    backends_wanted: dict[str, int] = {}
    #: With `coordination`: the replicas that this one hears, itself included; 0 without the store.
    replicas: int | None = None
