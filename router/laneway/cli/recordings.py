"""Packs a folder of recordings as a batch file, with one line for each."""

import base64
import json
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from laneway.core.errors import SetupError

# A recording of this size still fits in one line of a job once it is encoded in base64.
MAX_RECORDING_BYTES = 25_000_000
MAX_FOLDER_BYTES = 750 << 20
EXTENSIONS = "aac aif aiff flac m4a mp3 mp4 mpeg mpga oga ogg opus wav webm"


def find_recordings(folder: Path) -> dict[str, Path]:
    """Returns the recordings at any depth by their paths in the folder, in order.

    Hidden files are left out, since macOS puts one beside each file on other systems' disks.
    """
    wanted, paths = {f".{extension}" for extension in EXTENSIONS.split()}, list[Path]()
    for parent, folders, files in os.walk(folder, onerror=_fail):
        folders[:] = [name for name in folders if not name.startswith(".")]
        paths += [Path(parent, name) for name in files if not name.startswith(".")]
    found = {
        _printable(path.relative_to(folder).as_posix()): path
        for path in sorted(paths)
        if path.suffix.lower() in wanted and stat.S_ISREG(path.stat().st_mode)
    }
    if not found:
        raise SetupError(f"{folder} has no recordings; their names must end in one of {EXTENSIONS}")
    sizes = {name: path.stat().st_size for name, path in found.items()}
    if large := [name for name, size in sizes.items() if size > MAX_RECORDING_BYTES]:
        cause = f"a recording may be at most {MAX_RECORDING_BYTES // 10**6} MB"
        raise SetupError(f"{cause}; split or compress {', '.join(large[:10])}")
    if sum(sizes.values()) > MAX_FOLDER_BYTES:
        cause = f"a job may have at most {MAX_FOLDER_BYTES >> 20} MiB of recordings"
        raise SetupError(f"{cause}; run parts of {folder} as jobs of their own")
    return found


@contextmanager
def packed(folder: Path, endpoint: str) -> Iterator[Path]:
    """Yields a temporary batch file. The same recordings always give the same file."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        for name, path in find_recordings(folder).items():
            body = {"filename": name, "file": base64.b64encode(path.read_bytes()).decode()}
            print(json.dumps({"custom_id": name, "url": endpoint, "body": body}), file=file)
        file.flush()
        yield Path(file.name)


def _printable(name: str) -> str:
    """Escapes what a `custom_id` cannot hold, such as a byte that is not UTF-8."""
    return "".join(c if c.isprintable() or c.isspace() else ascii(c)[1:-1] for c in name)


def _fail(error: OSError) -> None:
    raise error
