"""What must hold for any fleet, policy and traffic. Each seed draws all three."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from laneway.scheduling.scheduler import Scheduler
from laneway.scheduling.state.endpoint import Endpoint
from laneway.scheduling.state.meters import Cap
from laneway.scheduling.tuning import MAX_PREEMPTIONS
from laneway.tools.simulation.traffic import Arrival
from tests.support.fleets import configure, simulation

SECONDS = 40


def draw(dice, has_roles=False):
    names = [
        f"{dice.choice(['gpu', 'gpu', 'tpu', 'lpu', 'cpu'])}-{n}" for n in range(dice.randint(1, 4))
    ]
    roles = {}
    if has_roles:
        roles = {f"gpu-r{n}": dice.choice(["prefill", "decode", "both"]) for n in range(2)}
        roles |= {"gpu-p": "prefill", "gpu-d": "decode"}
        names = [*names[: dice.randint(0, 1)], *roles]
    adapter = "sglang" if roles and "both" not in roles.values() else "vllm"
    caps = {
        "dollars_per_hour": dice.choice([0.02, 0.1, 50]),
        "tokens_per_day": dice.choice([6e4, 1e9]),
    }
    config = configure(
        " ".join(names),
        {name: {"limits": caps} for name in names if name.startswith("lpu")}
        | {name: {"role": role, "adapter": adapter} for name, role in roles.items()},
        classes={
            "interactive": {
                "ttft": dice.choice(["100ms", "500ms", "2s"]),
                "pick": dice.choice(["cheapest", "fastest"]),
            },
            "standard": {"preemptible": dice.random() < 0.5},
            "batch": {"min_share": dice.choice([0, 0.1])},
        },
        tenants=[{"name": name, "api_key_env": "K"} for name in "ab"],
        rules=[{"when": {"tenant": "b"}, "require": "owned"}],
    )
    devices = {
        name: {
            "slots": dice.choice([1, 8, 256]),
            "chunk_tokens": dice.choice([512, 8192]),
            "faults": [
                {"kind": kind, "at": f"{dice.randrange(SECONDS)}s", "lasts": "4s"}
                for kind in ("crash", "hang")
                if dice.random() < 0.2
            ],
        }
        for name in names
    }
    trace = [
        Arrival(
            at=dice.choice([dice.uniform(0, SECONDS), 10.0]),
            prompt_tokens=int(dice.lognormvariate(6, 1.3)) + 1,
            reply_tokens=dice.randint(1, 100),
            latency_class=dice.choice(["", "interactive", "standard", "batch"]),
            streaming=dice.random() < 0.5,
            tenant=dice.choice("ab"),
            user=dice.choice(["", "x"]),
            max_tokens=100,
        )
        for _ in range(150)
    ]
    return config, devices, [*trace, replace(trace[0], at=SECONDS)]


def disturb(run, dice):
    router, scheduler = run.router, run.router.scheduler

    def cancel_one():
        if router.attempts:
            dice.choice(list(router.attempts.values())).cancel()

    def set_health(name, down_reason):
        scheduler.set_health(name, down_reason)
        router.decide_soon()

    for _ in range(15):
        run.clock.at(dice.uniform(0, SECONDS), cancel_one)
    name, at = dice.choice(list(run.devices)), dice.uniform(0, SECONDS)
    run.clock.at(at, lambda: set_health(name, "down"))
    run.clock.at(at + 5, lambda: set_health(name, ""))


def play_and_check(seed, has_roles=False):
    dice = random.Random(seed)
    config, devices, trace = draw(dice, has_roles)
    run = simulation(config, trace, devices=devices)
    router, scheduler, endings = run.router, run.router.scheduler, Counter()
    ended = run._ended
    run._ended = lambda *given: (endings.update(given[-1:]), ended(*given))
    for name, device in devices.items():
        if name.startswith("cpu"):
            scheduler.set_health(name, "", device["slots"])
    disturb(run, dice)
    run.play()
    run.clock.run(until=600, done=lambda: not router.attempts)

    for backend in config.backends:
        there = [request for request in run.requests if request.backend == backend.name]
        if "hosted" in backend.tags:
            assert all(request.arrival.tenant == "a" for request in there)
            tokens = sum(t.arrival.prompt_tokens + len(t.arrivals) for t in there if t.arrivals)
            assert tokens <= min(
                backend.limits.tokens_per_day, backend.limits.dollars_per_hour * 1e6
            )
    # Only batch work whose every backend has spent its cap may still be waiting.
    for queued in list(router.attempts):
        assert queued.class_name == "batch"
        assert all(name.startswith("lpu") for name in queued.eligible.backend_names)
        router.attempts[queued].cancel()

    assert [endings[request] for request in run.requests] == [1] * len(trace)
    assert max(request.preemptions for request in run.requests) <= MAX_PREEMPTIONS
    assert all(
        len(t.arrivals) == t.arrival.reply_tokens for t in run.requests if t.outcome == "finished"
    )
    assert not scheduler.queue
    assert not +scheduler.queue.count + scheduler.queue.prompt_bytes
    for backend in scheduler.backends.values():
        (endpoint,) = backend.endpoints
        counts = endpoint.sequences, endpoint.context_tokens, endpoint.requests
        tables = endpoint.preemptible, endpoint.by_tenant, endpoint.decoding, endpoint.deadlines
        held = (
            endpoint.prefills.pending,
            endpoint.transfers.tokens,
            endpoint.memory.running.held,
            scheduler.leases.on[backend.name],
        )
        assert not any([*counts, *tables, *held])
        assert not any(cap.reserved for cap in backend.budget.caps.values())


@pytest.mark.parametrize("seed", range(25))
def test_every_request_ends_once_every_count_returns_to_zero_and_no_limit_is_crossed(seed):
    play_and_check(seed)


@pytest.mark.parametrize("seed", range(7))
def test_the_same_holds_where_requests_are_split(seed):
    play_and_check(seed, has_roles=True)


@pytest.mark.parametrize(
    ("owner", "method", "count"),
    [
        (Endpoint, "add", "context_tokens"),
        (Cap, "spend", "reserved"),
    ],
)
def test_a_single_leak_fails_those_checks(monkeypatch, owner, method, count):
    sound = getattr(owner, method)

    def leak_once(self, *arguments):
        sound(self, *arguments)
        setattr(self, count, getattr(self, count) + 1e-3)
        monkeypatch.undo()

    monkeypatch.setattr(owner, method, leak_once)
    with pytest.raises(AssertionError, match="= any"):
        play_and_check(seed=0)


@pytest.mark.parametrize("seed", range(5))
def test_explain_foretells_where_a_request_goes(seed, monkeypatch):
    submit, compared = Scheduler.submit, []

    def explain_first(scheduler, queued, now):
        chosen = scheduler.explain(queued, now).chosen
        submit(scheduler, queued, now)
        leases = [e for on in scheduler.leases.on.values() for e in on if e.queued is queued]
        compared.extend((each.deployment, chosen.deployment) for each in leases)

    monkeypatch.setattr(Scheduler, "submit", explain_first)
    config, devices, trace = draw(random.Random(seed))
    simulation(config, trace, devices=devices).play()
    assert compared
    assert all(sent is foretold for sent, foretold in compared)
