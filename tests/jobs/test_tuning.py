"""Fine-tuning jobs, with a scripted Ray. tests/engines has the real one."""

import asyncio
import json
import stat
from pathlib import Path
from unittest import mock

import openai
import pytest

from laneway.client import AsyncClient, Client, JobSpec, LanewayError, TuningSpec
from laneway.core.errors import Unavailable
from laneway.jobs.tuning.ray import Ray
from laneway.jobs.tuning.workspace import Workspace
from tests.support.backend import delta, ending
from tests.support.fake_ray import FakeRay
from tests.support.jobs import batch_line, ended, results_of, state_of, submit
from tests.support.process import run, serving, wait_for
from tests.support.rig import until
from tests.support.spying import until_called

EXAMPLE = '{"prompt": "Hi", "completion": "Ahoy"}\n'


@pytest.fixture(autouse=True)
def briskly(monkeypatch, quick_probes):
    for name in (
        *("jobs.tuning.run.STEP_EVERY_S", "jobs.tuning.run.MIN_DRAIN_S", "jobs.worker.BUSY_POLL_S"),
        *("jobs.worker.POLL_S", "jobs.worker.PURGE_EVERY_S", "jobs.tuning.loader.POLL_S"),
        *("jobs.tuning.tuner.READ_MODELS_EVERY_S", "jobs.tuning.loader.SETTLE_S"),
    ):
        monkeypatch.setattr(f"laneway.{name}", 0.05)


@pytest.fixture
async def ray():
    async with FakeRay() as server:
        yield server


@pytest.fixture
def trainer(ray, tmp_path):
    (folder := tmp_path / "shared $HOME").mkdir()
    return {"name": "ray", "url": ray.url, "models": {"m": "org/weights"}, "folder": str(folder)}


@pytest.fixture
def tune(tmp_path):
    def start(client, text=EXAMPLE, **fields):
        (path := tmp_path / "train.jsonl").write_text(text)
        return client.create_job(path, JobSpec(tuning=TuningSpec(**fields)))

    return start


@pytest.fixture
async def rig(serve, backend, trainer, state):
    return await serve({"name": "a", "url": backend.url}, trainers=[trainer], state=state)


async def when(client, job, condition):
    async def holds():
        nonlocal job
        return condition((job := await client.get_job(job.id)).tuning)

    await until(holds)
    return job.tuning


async def finish(ray, client, job, count=1):
    await ray.submitted(count)
    ray.end("SUCCEEDED")
    return await when(client, job, lambda tuning: tuning.served_by or tuning.serving_problem)


async def test_a_file_becomes_a_model_that_is_loaded_again_after_a_restart(rig, ray, backend, tune):
    job = await tune(rig.grpc, EXAMPLE * 600, name="pirate", rank=8)
    folder = await ray.submitted()
    settings = json.loads((folder / "settings.json").read_text())
    assert (settings["weights"], settings["rank"], settings["epochs"]) == ("org/weights", 8, 3)
    assert len((folder / "examples.jsonl").read_text().splitlines()) == 600
    assert ray.submissions[0]["entrypoint_num_gpus"] == 1
    (folder / "report.json").write_text('{"step": 3, "steps": 9, "loss": 1.5}')
    assert (await when(rig.grpc, job, lambda tuning: tuning.step)).loss == 1.5
    tuning = await finish(ray, rig.grpc, job)
    assert (tuning.model, tuning.served_by, tuning.loss_after) == ("ft:m:pirate", ["a"], 0.5)
    assert backend.loras == {f"laneway-{job.id}": tuning.adapter_path}
    assert not (await rig.ask("grpc", model="ft:m:pirate")).error
    assert backend.seen[-1].body["model"] == f"laneway-{job.id}"
    assert await rig.metric("requests_total", model="m") == 1
    assert "pirate" not in await rig.scrape()
    backend.loras.clear()
    await until(lambda: backend.loras)
    await rig.grpc.delete_job(job.id)
    await until(lambda: not (backend.loras or folder.exists()))
    assert (await rig.ask("http", model="ft:m:pirate")).error == "model_not_found"


async def test_a_model_is_its_tenants_alone(
    serve, backend, trainer, ray, tune, monkeypatch, tmp_path
):
    for name in "ab":
        monkeypatch.setenv(name, name)
    tenants = [{"name": name, "api_key_env": name} for name in "ab"]
    rig = await serve({"name": "x", "url": backend.url}, trainers=[trainer], tenants=tenants)
    async with (
        AsyncClient(rig.address, api_key="a") as a,
        AsyncClient(rig.address, api_key="b") as b,
    ):
        job = await tune(a, name="mine")
        await finish(ray, a, job)
        assert [model.name for model in await a.list_models()] == ["m", "ft:m:mine"]
        assert [model.name for model in await b.list_models()] == ["m"]
        batch = await submit(a, tmp_path, batch_line("one", model="ft:m:mine"))
        assert '"model":"ft:m:mine"' in (await results_of(a, batch))[0].output_json
        with pytest.raises(LanewayError, match="has the name ft:m:mine"):
            await tune(a, name="mine")
        assert (await tune(b, name="mine")).tuning.model == "ft:m:mine"
    for key, model in (("b", "ft:m:mine"), ("b", f"laneway-{job.id}"), ("a", f"laneway-{job.id}")):
        refused = await rig.ask("http", key=key, model=model)
        assert (refused.error, refused.message[-16:]) == ("model_not_found", "the models are m")
    sdk = rig.openai.with_options(api_key="a")
    assert [each.id for each in (await sdk.batches.list()).data] == [batch.id]
    with pytest.raises(openai.NotFoundError):
        await sdk.batches.cancel(job.id)


async def test_only_backends_that_have_it_are_used_and_the_others_say_how(
    serve, fake, trainer, ray, tune
):
    on, off, lpu = await fake(), await fake(), await fake()
    off.loras = None
    rig = await serve(
        {"name": "off", "url": off.url, "hardware": "tpu"},
        {"name": "on", "url": on.url},
        {"name": "lpu", "url": lpu.url, "adapter": "openai", "hardware": "lpu"},
        trainers=[trainer],
    )
    await finish(ray, rig.grpc, job := await tune(rig.grpc))
    tuning = await when(rig.grpc, job, lambda tuning: tuning.served_by and tuning.serving_problem)
    assert f"--lora-modules laneway-{job.id}={tuning.adapter_path}" in tuning.serving_problem
    assert (await rig.ask("http", model=tuning.model)).backend == "on"
    off.models.append(f"laneway-{job.id}")  # The operator has done as it says.
    await when(rig.grpc, job, lambda tuning: len(tuning.served_by) == 2)
    assert (await rig.ask("http", model=tuning.model)).backend == "off"


async def test_a_bad_file_never_reaches_the_trainer_and_frees_its_name(rig, ray, tune):
    job = await ended(rig.grpc, await tune(rig.grpc, EXAMPLE + '{"prompt": "Hi"}', name="x"))
    assert (state_of(job), job.error.message[:16], ray.submissions) == (
        "failed",
        "line 2: it needs",
        [],
    )
    assert (await tune(rig.grpc, name="x")).tuning.model == "ft:m:x"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model": "/etc"}, "cannot be fine-tuned; choose from m"),
        ({"name": "../x; ls"}, "name may have"),
        ({"epochs": 21}, "epochs must be from 1 to 20"),
        ({"learning_rate": float("nan")}, "learning_rate must be"),
    ],
)
async def test_a_caller_chooses_no_path_and_only_bounded_numbers(rig, tune, fields, cause):
    with pytest.raises(LanewayError, match=cause):
        await tune(rig.grpc, **fields)


async def test_examples_go_only_where_policy_allows(serve, backend, trainer, tune):
    entry = {"name": "a", "url": backend.url, "labels": "eu"}
    rig = await serve(entry, trainers=[trainer], rules=[{"require": "eu"}])
    with pytest.raises(LanewayError, match="policy requires"):
        await tune(rig.grpc)


async def test_jobs_take_turns_and_cancelling_stops_one_on_ray(rig, ray, tune):
    jobs = [await tune(rig.grpc)]
    folder = await ray.submitted()
    for _ in range(2):
        jobs.append(await tune(rig.grpc))
        await when(rig.grpc, jobs[-1], lambda tuning: tuning.activity == "waiting for a trainer")
    await rig.grpc.cancel_job(jobs[0].id)
    assert state_of(await ended(rig.grpc, jobs[0])) == "cancelled"
    assert (await ray.submitted(2)).name == jobs[1].id
    assert [job["status"] for job in ray.jobs.values()] == ["STOPPED", "RUNNING"]
    await until(lambda: not folder.exists())


@pytest.mark.parametrize(
    ("report", "cause"),
    [({"error": "OutOfMemoryError: CUDA"}, "OutOfMemoryError: CUDA"), (None, "It failed: no peft")],
)
async def test_a_failure_shows_its_cause(rig, ray, tune, report, cause, caplog):
    job = await tune(rig.grpc)
    await ray.submitted()
    ray.end("FAILED", report, message="It failed, last available logs:\nTraceback\nno peft\n")
    assert (await ended(rig.grpc, job)).error.message == cause
    assert cause not in str([vars(record) for record in caplog.records])


async def test_a_lost_machine_is_tried_again_but_not_for_ever(rig, ray, tune):
    job = await tune(rig.grpc)
    folder = await ray.submitted()
    ray.end("FAILED", error_type="JOB_SUPERVISOR_ACTOR_DIED")
    assert await ray.submitted(2) == folder
    await until_called(Ray, "find", 2)
    ray.jobs.clear()
    await ray.submitted(3)
    ray.end("FAILED", error_type="JOB_SUPERVISOR_ACTOR_DIED", message="the node died")
    assert (await ended(rig.grpc, job)).error.message == "the node died"


@pytest.fixture
async def sharing(serve, fake, trainer, quick_probes):
    shared, other, provider = await fake(), await fake(), await fake()
    rig = await serve(
        {"name": "Shared", "url": shared.url, "hardware": "tpu"},
        {"name": "other", "url": other.url},
        {"name": "provider", "url": provider.url, "labels": "hosted", "models": "m"},
        trainers=[trainer | {"shares_gpus_with": "Shared"}],
    )
    return rig, shared, other


async def test_a_shared_backend_is_drained_first_and_returned_afterwards(sharing, ray, tune):
    (rig, shared, _), go = sharing, asyncio.Event()
    shared.answer([delta(content="one"), go, delta(content=" two"), *ending()])
    stream = asyncio.create_task(rig.ask("http"))
    await until(lambda: shared.seen)
    job = await tune(rig.grpc)
    await when(rig.grpc, job, lambda tuning: "requests to end on Shared" in tuning.activity)
    assert ((await rig.ask("http")).backend, ray.submissions) == ("other", [])
    go.set()
    assert (await stream).text == "one two"
    await finish(ray, rig.grpc, job)
    await rig.until_metric("backend_up", 3)


async def test_the_last_backend_of_a_model_goes_on_serving(sharing, ray, tune):
    rig, _, other = sharing
    await tune(rig.grpc)
    await ray.submitted()
    other.healthy = False
    await rig.until_metric("backend_up", 1, backend="Shared")
    assert (await rig.ask("http")).backend == "Shared"


async def test_no_backend_is_drained_for_a_trainer_that_is_away(sharing, ray, tune):
    (rig, *_), ray.status = sharing, 502
    job = await tune(rig.grpc)
    await when(rig.grpc, job, lambda tuning: "trainer ray answered 502" in tuning.activity)
    assert await rig.metric("backend_up") == 3
    ray.status = 200
    assert (await finish(ray, rig.grpc, job)).served_by


@pytest.mark.timeout(120)
async def test_a_job_outlives_its_gateway_and_is_submitted_once(backend, trainer, ray, tmp_path):
    entry, file = {"name": "a", "adapter": "vllm", "url": backend.url}, tmp_path / "train.jsonl"
    file.write_text(EXAMPLE)

    def first_life():
        with (
            serving(tmp_path, entry, trainers=[trainer]) as (process, listen),
            Client(listen["grpc"]) as client,
        ):
            job = client.create_job(file, JobSpec(tuning=TuningSpec(name="x")))
            wait_for(lambda: ray.submissions)
            process.kill()
            return job

    def second_life(job):
        with serving(tmp_path, entry, trainers=[trainer]) as (_, listen):
            attached = run("jobs", "attach", job.id, "--address", listen["grpc"])
            refused = run("tune", file, "--name", "x", "--address", listen["grpc"])
            return attached, refused, run("jobs", "show", job.id, "--address", listen["grpc"])

    job = await asyncio.to_thread(first_life)
    ray.end("SUCCEEDED")
    attached, refused, shown = await asyncio.to_thread(second_life, job)
    assert (attached.stdout, len(ray.submissions)) == ("ft:m:x\n", 1)
    assert "Loss 2.500 before and 0.500 after" in attached.stderr
    assert "delete it, or choose another" in refused.stderr
    assert "backends a\n" in shown.stdout


async def test_a_backend_is_returned_even_while_the_store_is_away(sharing, ray, tune, monkeypatch):
    rig, _, other = sharing
    await tune(rig.grpc)
    await ray.submitted()

    def away(_):
        raise Unavailable("the store is away")

    monkeypatch.setattr("laneway.jobs.store.jobs.active", away)
    await rig.until_metric("job_storage_up", 0)
    other.healthy = False
    await rig.until_metric("backend_up", 1, backend="Shared")


async def test_the_last_backend_of_a_tuned_model_goes_on_serving(sharing, ray, tune):
    rig, _, other = sharing
    other.loras = None
    first = await tune(rig.grpc, name="x")
    await ray.submitted()
    await tune(rig.grpc)  # The trainer is never idle.
    await finish(ray, rig.grpc, first)
    await ray.submitted(2)
    await when(rig.grpc, first, lambda tuning: tuning.served_by)
    assert (await rig.ask("http", model="ft:m:x")).backend == "Shared"


async def test_a_job_is_stopped_on_ray_however_late_it_is_taken_up(rig, ray, tune, monkeypatch):
    monkeypatch.setattr("laneway.jobs.tuning.run.MAX_STOPPING_S", -1)
    job = await tune(rig.grpc)
    await ray.submitted()
    await rig.grpc.cancel_job(job.id)
    await ended(rig.grpc, job)
    assert [each["status"] for each in ray.jobs.values()] == ["STOPPED"]


async def test_cancelling_does_not_wait_for_ray_to_find_a_gpu(rig, ray, tune):
    job = await tune(rig.grpc)
    await ray.submitted()
    ray.end("PENDING")
    await rig.grpc.cancel_job(job.id)
    job = await ended(rig.grpc, job)
    assert (state_of(job), job.error.message) == ("cancelled", "")


async def test_an_adapter_that_is_found_only_after_the_window_is_kept(rig, ray, tmp_path):
    (path := tmp_path / "train.jsonl").write_text(EXAMPLE)
    spec = JobSpec(tuning=TuningSpec(), completion_window={"seconds": 3})
    job = await rig.grpc.create_job(path, spec)
    await ray.submitted()
    ray.status = 502
    ray.end("SUCCEEDED")

    async def expiring():
        return state_of(await rig.grpc.get_job(job.id)) != "running"

    await until(expiring)
    await until_called(Ray, "_call", 3)
    ray.status = 200
    assert state_of(await ended(rig.grpc, job)) == "completed"


def test_a_shared_folder_that_fails_raises_nothing(tmp_path):
    workspace = Workspace(str(tmp_path / ("x" * 300) / "job"))  # Like a stale mount, to pathlib.
    assert not any((workspace.remove(), workspace.has_adapter(), workspace.report()))


@pytest.mark.parametrize(
    ("above", "own"), [(0o755, 0o700), (0o777, 0o2770), (0o2770, 0o2770), (0o2755, 0o2750)]
)
async def test_a_jobs_folder_is_shared_at_most_with_a_group(rig, ray, tune, trainer, above, own):
    Path(trainer["folder"]).chmod(above)
    await tune(rig.grpc)
    folder = await ray.submitted()
    assert stat.S_IMODE(folder.stat().st_mode) == own
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {own & 0o660}


async def test_examples_that_were_cut_are_counted_in_the_job(rig, ray, tune):
    job = await tune(rig.grpc, EXAMPLE * 3)
    await ray.submitted()
    ray.end("FAILED", {"truncated": 2, "error": "PermissionError: Permission denied"})
    job = await ended(rig.grpc, job)
    assert (job.tuning.truncated_examples, "2770" in job.error.message) == (2, True)


async def test_a_deleted_model_is_unloaded_by_a_gateway_that_never_knew_it(rig, ray, backend, tune):
    job = await tune(rig.grpc)
    folder = Path((await finish(ray, rig.grpc, job)).adapter_path).parent
    loader = rig.gateway.jobs.loader
    with mock.patch.object(loader, "_pending_changes", dict):  # It is down, as in a restart.
        await rig.grpc.delete_job(job.id)
        await until(lambda: not (folder.exists() or loader._fleet.tuned))
        loader._known.clear()
        assert backend.loras
    await until(lambda: not backend.loras)
