"""Stores a state as this version writes it. Usage: python -m tests.promises.make_state FILE

Add one when the schema changes. Never replace one: each stands for what users have on their disks.
"""

import asyncio
import os
import sqlite3
import sys
import tempfile
import time
from pathlib import Path

import openai

from laneway.client import AsyncClient, JobSpec, TuningSpec
from laneway.policy.tenants import stored_hash
from laneway.scheduling.state.meters import CAP_SLICES
from tests.support.backend import HANG, FakeBackend
from tests.support.fake_ray import FakeRay
from tests.support.jobs import echo, ended, numbered, prompt_of, submit
from tests.support.process import run, serving
from tests.support.rig import until
from tests.support.spending import stored_spending

CENTURY_S = 100 * 365 * 86_400
KEPT_HOUR = 24 * 365 * 99  # Late in 2068, so that no retention removes it.


async def fill(folder, listen, ray):
    async with (
        AsyncClient(listen["grpc"]) as client,
        openai.AsyncOpenAI(base_url=f"http://{listen['http']}/v1", api_key="-") as sdk,
    ):
        file = await sdk.files.create(
            file=("kept.jsonl", numbered(3, "d").encode()), purpose="batch"
        )
        batch = await sdk.batches.create(
            input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
        )
        await ended(client, batch)
        first = await sdk.responses.create(model="m", input="kept")
        await sdk.responses.create(model="m", input="more", previous_response_id=first.id)
        (examples := folder / "examples.jsonl").write_text('{"prompt": "Hi", "completion": "Ahoy"}')
        tuning = await client.create_job(examples, JobSpec(tuning=TuningSpec(name="kept")))
        await ray.submitted()
        ray.end("SUCCEEDED")
        await ended(client, tuning)
        text = numbered(20) + "not a request\n"
        job = await submit(client, folder, text, key="half", parameters={"max_tokens": 9})

        async def is_half_done():
            return (await client.get_job(job.id)).batch.succeeded == 10

        await until(is_half_done, 30)
        await until(lambda: stored_spending(folder))


def administer(folder, url):
    """Issues a key, uses it, and drains a backend. The half-done job has no tenant, and waits."""
    (folder / "admin").write_text("admin")
    entries = [{"name": name, "adapter": "vllm", "url": url} for name in ("used", "spare")]
    keys = {"admin": {"api_key_file": str(folder / "admin")}, "tenants": [{"name": "t"}]}
    with serving(folder, *entries, state=str(folder), **keys) as (_, listen):
        env = os.environ | {"LANEWAY_ADDRESS": listen["grpc"], "LANEWAY_API_KEY": "admin"}
        run("backends", "drain", "spare", env=env, check=True)
        key = run("keys", "create", "--tenant", "t", env=env, check=True).stdout.strip()
        run("chat", "hi", env=env | {"LANEWAY_API_KEY": key}, check=True)


async def main(out):
    backend = await FakeBackend().start()
    backend.default = lambda body: [HANG] if len(prompt_of(body)) == 3 else echo(body)
    with tempfile.TemporaryDirectory() as name:
        async with FakeRay() as ray:
            folder, entry = Path(name), {"name": "old", "adapter": "vllm", "url": backend.url}
            entry["limits"] = {"tokens_per_day": 1e9}
            trainer = {"name": "ray", "url": ray.url, "models": "m", "folder": name}
            running = serving(folder, entry, state=name, trainers=[trainer])
            process, listen = await asyncio.to_thread(running.__enter__)
            try:
                await fill(folder, listen, ray)
            finally:
                process.kill()
                process.wait()
        await asyncio.to_thread(administer, folder, backend.url)
        db = sqlite3.connect(folder / "laneway.db", isolation_level=None)
        db.execute(f"UPDATE files SET expires_at = expires_at + {CENTURY_S} WHERE expires_at > 0")
        db.execute(
            f"UPDATE jobs SET deadline = deadline + {CENTURY_S}, keep_s = keep_s + {CENTURY_S}"
        )
        db.execute(f"UPDATE jobs SET keep_results_s = {CENTURY_S} WHERE keep_results_s > 0")
        db.execute("UPDATE jobs SET folder = '/mnt/tuning/' || id WHERE folder IS NOT NULL")
        db.execute(f"UPDATE linked_responses SET created_at = created_at + {CENTURY_S}")
        # The entries of a cap are named for their slice of its window.
        far = f"old:{int((time.time() + CENTURY_S) * CAP_SLICES / 86_400)}"
        db.execute("DELETE FROM spending WHERE rowid > (SELECT min(rowid) FROM spending)")
        db.execute(f"UPDATE spending SET entry = ?, expires_at = expires_at + {CENTURY_S}", [far])
        db.execute("UPDATE api_keys SET hash = ?", [stored_hash("lw-kept")])
        db.execute(f"UPDATE usage SET hour = hour % 24 + {KEPT_HOUR}")
        db.execute("UPDATE workers SET alive_until = 0")
        db.execute("VACUUM INTO ?", [out])


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
