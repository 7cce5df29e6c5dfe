import pkgutil

from benchmarks.ablations import CONSTANTS, RULES
from benchmarks.cases import CASES
from laneway.scheduling import tuning

# These bound memory or a refusal, which no simulation reaches. Each has a test of its own.
LIMITS = {
    "ASSUMED_MAX_TOKENS",
    "MAX_BLOCKS",
    "MAX_QUEUED",
    "MAX_QUEUED_BYTES",
    "MAX_RESUME_WAIT_S",
    "MAX_SESSIONS",
    "SESSION_KEPT_S",
}
# The simulator has no heat, no API server to relieve, and no transfers that fail.
NOT_SIMULATED = {"HEAT_PRICE", "STREAM_INTERVAL", "FAILING_PAIR_S"}


def test_every_constant_has_an_ablation_on_cases_that_exist():
    assert {
        name for name in vars(tuning) if name.isupper()
    } == CONSTANTS.keys() | LIMITS | NOT_SIMULATED
    assert all(
        callable(pkgutil.resolve_name(f"laneway.scheduling.{f}")) for f, *_ in RULES.values()
    )
    for *_, cases in (CONSTANTS | RULES).values():
        assert set(cases.split(", ")) <= CASES.keys()
