"""Ray's Jobs API, over plain HTTP so that the gateway needs no Ray. It knows nothing of jobs."""

import asyncio
import http.client
import shlex
from pathlib import Path
from typing import NamedTuple

import msgspec

from laneway.config.trainers import Trainer
from laneway.core.errors import SetupError, shorten
from laneway.core.fetch import fetch

TIMEOUT_S = 30.0

# The machine was lost, or none was free for 15 minutes. The work itself has not failed.
_TRANSIENT = {"JOB_SUPERVISOR_ACTOR_DIED", "JOB_SUPERVISOR_ACTOR_START_TIMEOUT"}
_QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


class TrainerUnavailable(Exception):
    """The trainer did not answer, or not as it should. The same call may work later."""


class Submission(NamedTuple):
    is_over: bool
    succeeded: bool
    #: The job ended because of the cluster, and not because of an error of its own.
    was_cut_off: bool
    cause: str
    is_pending: bool = False


class _Details(msgspec.Struct):
    status: str
    message: str | None = None
    error_type: str | None = None


class Ray:
    def __init__(self, settings: Trainer) -> None:
        self._settings = settings

    async def submit(self, name: str, script: Path) -> None:
        """Submits a script. Ray refuses a repeated name, so submitting twice runs it once."""
        body = {
            "submission_id": name,
            "entrypoint": shlex.join([self._settings.python, str(script)]),
            "entrypoint_num_gpus": self._settings.gpus,
            "entrypoint_num_cpus": 1,
            "runtime_env": {"env_vars": _QUIET},
        }
        status, reply = await self._call("", msgspec.json.encode(body))
        if status != 200 and b"already exists" not in reply:
            raise self._unexpected_reply(status, reply)

    async def find(self, name: str) -> Submission | None:
        status, reply = await self._call(name, None)
        if status == 404 and b"does not exist" in reply:
            return None
        try:
            details = msgspec.json.decode(reply, type=_Details)
        except ValueError:
            raise self._unexpected_reply(status, reply) from None
        stopped, message = details.status == "STOPPED", details.message or details.status
        return Submission(
            is_over=details.status in ("SUCCEEDED", "FAILED", "STOPPED"),
            succeeded=details.status == "SUCCEEDED",
            was_cut_off=details.error_type in _TRANSIENT,
            cause="it was stopped on Ray" if stopped else _summarize(message),
            is_pending=details.status == "PENDING",
        )

    async def stop(self, name: str) -> bool:
        """Asks Ray to stop a job, and returns whether it passed that on.

        A pending job is told only once it has its GPUs.
        """
        status, reply = await self._call(f"{name}/stop", b"{}")
        if status not in (200, 404):
            raise self._unexpected_reply(status, reply)
        return status == 200 and b"true" in reply

    def _unexpected_reply(self, status: int, reply: bytes) -> TrainerUnavailable:
        said = "" if status in (401, 403) else reply.decode(errors="replace").strip()
        last_line = shorten(said.rpartition("\n")[2], 300) or "is its key right?"
        return TrainerUnavailable(f"trainer {self._settings.name} answered {status}: {last_line}")

    async def _call(self, path: str, body: bytes | None) -> tuple[int, bytes]:
        try:
            return await asyncio.to_thread(self._fetch, path, body)
        except (OSError, http.client.HTTPException, SetupError) as error:
            cause = getattr(error, "reason", error)
            raise TrainerUnavailable(
                f"trainer {self._settings.name} is not answering: {cause}"
            ) from None

    def _fetch(self, path: str, body: bytes | None) -> tuple[int, bytes]:
        url = f"{self._settings.url}/api/jobs/{path}"
        return fetch(url, TIMEOUT_S, key=self._settings.api_key(), json=body)


def _summarize(message: str) -> str:
    """Cuts Ray's message down to its verdict and the last line of the log."""
    first, *log = message.strip().splitlines() or [""]
    return shorten(f"{first.partition(', last available')[0]}: {log[-1]}" if log else first, 1000)
