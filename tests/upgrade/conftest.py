import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.release import LAST_RELEASE


@dataclass
class Version:
    """A source tree, and a `laneway` command that runs it with this environment's libraries."""

    source: Path
    laneway: Path

    @classmethod
    def of(cls, source, folder):
        laneway = folder / "laneway"
        laneway.write_text(
            "#!/bin/sh\n"
            f'export PYTHONPATH="{source}/router:{source}/backends:$PYTHONPATH"\n'
            f'exec "{sys.executable}" -m laneway "$@"\n'
        )
        laneway.chmod(0o755)
        return cls(source, laneway)


@pytest.fixture(scope="session")
def old(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    archive = subprocess.run(["git", "archive", LAST_RELEASE], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this clone lacks {LAST_RELEASE}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return Version.of(folder, folder)


@pytest.fixture(scope="session")
def new(tmp_path_factory):
    return Version.of(Path.cwd(), tmp_path_factory.mktemp("new"))
