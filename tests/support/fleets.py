"""Fleets for the scheduler's tests, which all run on a virtual clock."""

from dataclasses import replace

from laneway.config.schema import Config
from laneway.core.attempt import AttemptOutcome
from laneway.policy.tiers import find_tiers
from laneway.scheduling.scheduler import Scheduler
from laneway.scheduling.state.backend import Listing
from laneway.scheduling.state.eligible import Eligible
from laneway.scheduling.state.queued import Lease, QueuedRequest
from laneway.tools.simulation.catalog import BUILT_IN
from laneway.tools.simulation.device_model import DeviceModel
from laneway.tools.simulation.gateway import Laneway
from laneway.tools.simulation.run import Run, Scenario
from laneway.tools.simulation.traffic import coding_agents

PRICE = {"input_per_mtok": 1, "output_per_mtok": 1}
AGENTS = {"interactive": {"ttft": "3s", "tpot": "60ms"}}
#: Two unlike servers for one model, and a pace that the slower can keep only with few prefills.
SPLIT_ROLES = {"gpu-p": {"role": "prefill"}, "gpu-d": {"role": "decode"}}
SPLIT_DEVICES = {
    "gpu-p": {"prefill_tokens_per_s": 22_000, "step": "12ms", "chunk_tokens": 8192},
    "gpu-d": {"prefill_tokens_per_s": 11_000, "step": "14ms", "per_1k_context": "15us"},
}
SPLIT_CLASSES = {"interactive": {"ttft": "2s", "tpot": "25ms"}}
TENANTS = [{"name": name, "api_key_env": name} for name in ("quiet", "loud")]


def configure(names, keys=None, **sections):
    """Each name starts with its hardware. `keys` adds to a backend by name. An LPU is hosted."""
    backends = [
        {"name": name, "hardware": name[:3], "url": "http://x", "models": ["m"]}
        | ({"adapter": "groq", "price": PRICE} if name[:3] == "lpu" else {"adapter": "vllm"})
        | (keys or {}).get(name, {})
        for name in names.split()
    ]
    return Config.model_validate({"backends": backends} | sections)


def simulation(config, trace, bulk=0, devices=None, policy=Laneway, warm_up_s=15, **options):
    """`devices` changes the built-in models, by backend name."""
    models = {
        b.name: DeviceModel.model_validate(BUILT_IN[b.hardware] | (devices or {}).get(b.name, {}))
        for b in config.backends
    }
    trace = sorted(trace, key=lambda arrival: arrival.at)
    return Run(Scenario(config, models, trace, bulk, warm_up_s), policy, **options)


def played(*arguments, **options):
    run = simulation(*arguments, **options)
    run.play()
    return run


def burst_of_sessions(seconds, seed):
    """One tenant has four agents at work when another starts 200 at once, and it then adds four."""
    trace = []
    for n, (tenant, per_s, start) in enumerate(
        (("quiet", 1, 0), ("loud", 50, 20), ("quiet", 1, 25))
    ):
        turns = coding_agents(per_s, seconds - start, 10 * seed + n)
        trace += (
            replace(each, tenant=tenant, at=start + (each.at if each.pause_s else each.at / 20))
            for each in turns
        )
    return trace


class Bench:
    """A scheduler to drive by hand, with every backend up and at its prior."""

    def __init__(self, names, keys=None, **sections):
        self.config = configure(names, keys, **sections)
        self.scheduler = Scheduler()
        self.now = 0.0
        for backend in self.config.backends:
            self.scheduler.configure(backend)
            self.scheduler.deploy(backend.name, dict.fromkeys(backend.models, Listing()))
            self.scheduler.set_health(backend.name, "")

    def deployment(self, backend, model="m"):
        return self.scheduler.backends[backend].deployments[model]

    def endpoint(self, backend):
        return self.scheduler.backends[backend].endpoints[0]

    def eligible(self, class_name="interactive", model="m"):
        serving = [self.deployment(b.name, model) for b in self.config.backends]
        return Eligible(*find_tiers(self.config.classes[class_name], (), serving))

    def queued(self, class_name="interactive", tokens=100, only=None, model="m", **fields):
        target = self.config.classes[class_name]
        return QueuedRequest(
            class_name=class_name,
            latency_class=target,
            eligible=Eligible((self.deployment(only, model),))
            if only
            else self.eligible(class_name, model),
            model=model,
            arrived_at=self.now,
            prompt_bytes=4 * tokens,
            **{"streaming": class_name != "batch"} | fields,
        )

    def submit(self, *arguments, **fields):
        """Returns the decisions that follow."""
        self.scheduler.submit(self.queued(*arguments, **fields), self.now)
        return self.decide()

    def decide(self, after_s=0.0):
        self.now += after_s
        return self.scheduler.decide(self.now)

    def drain(self, seconds):
        """Lets time pass, and returns the decisions made in it."""
        return [each for _ in range(round(seconds * 50)) for each in self.decide(after_s=0.02)]

    def lease(self, *arguments, **fields):
        (lease,) = self.submit(*arguments, **fields)
        assert isinstance(lease, Lease)
        return lease

    def answer(self, lease, tokens=1):
        """Its first token comes just when predicted, with `tokens - 1` more behind it."""
        self.now = max(self.now, lease.started_at + lease.predicted_ttft_s)
        lease.arrivals.extend([self.now] * tokens)
        self.scheduler.first_token(lease, self.now)
        return lease

    def finish(self, lease, usage=None):
        self.scheduler.release(lease, AttemptOutcome.FINISHED, self.now, usage)

    def fail(self, lease, error):
        self.scheduler.release(lease, AttemptOutcome.FAILED, self.now, error=error)
