"""A job's folder, which the gateway, the trainer and the engines all see. Every call blocks."""

import contextlib
import os
import shutil
import stat
from pathlib import Path

import msgspec

from laneway.core.errors import SetupError
from laneway.core.files import read_bounded
from laneway.jobs.job import ADAPTER_FOLDER, Job, Report
from laneway.jobs.store import tuning
from laneway.state.database import Database

_RECIPE = Path(__file__).with_name("recipe.py")


class Workspace:
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self.script = self._folder / "recipe.py"

    def prepare(self, database: Database, job: Job, weights: str) -> None:
        """Writes the examples, settings and script. The script comes last, and marks it done."""
        if self.script.exists():
            return
        file_mode = self._make_folder() & 0o660
        part, written = self._folder / f"{os.urandom(4).hex()}.part", 0
        with part.open("wb") as file:
            while True:
                with database.transaction(writes=False) as db:
                    if not (page := tuning.examples(db, job.key, written)):
                        break
                file.write(b"\n".join([*page, b""]))
                written += len(page)
        part.chmod(file_mode)
        part.replace(self._folder / "examples.jsonl")
        settings = msgspec.to_builtins(job.spec) | {"weights": weights}
        for path, content in (
            (self._folder / "settings.json", msgspec.json.encode(settings)),
            (self.script, _RECIPE.read_bytes()),
        ):
            part.write_bytes(content)
            part.chmod(file_mode)
            part.replace(path)

    def _make_folder(self) -> int:
        """Makes the folder for this user alone, and returns its mode.

        The trainer and the engines may be other users. If the folder above is shared with a group,
        by write permission or setgid, this one is shared with that group too.
        """
        self._folder.mkdir(mode=0o700, exist_ok=True)
        above, mode = self._folder.parent.stat(), 0o700
        if above.st_mode & (stat.S_IWGRP | stat.S_ISGID):
            mode = 0o2770 if above.st_mode & stat.S_IWGRP else 0o2750
            with contextlib.suppress(PermissionError):  # This user is not in that group.
                os.chown(self._folder, -1, above.st_gid)
        self._folder.chmod(mode)
        return mode

    def report(self) -> Report | None:
        try:
            return msgspec.json.decode(
                read_bounded(self._folder / "report.json", 1 << 20), type=Report
            )
        except (SetupError, ValueError):
            return None

    def has_adapter(self) -> bool:
        try:
            return (self._folder / ADAPTER_FOLDER / "adapter_config.json").exists()
        except OSError:
            return False

    def remove(self) -> bool:
        """Deletes the folder, and returns whether it is surely gone. The mount may be down."""
        shutil.rmtree(self._folder, ignore_errors=True)
        try:
            return self._folder.parent.is_dir() and not self._folder.exists()
        except OSError:  # A stale mount, or no permission.
            return False
