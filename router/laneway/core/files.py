"""Reads the files that an operator names, such as keys. No message repeats what it has read."""

import os
import re
import ssl
from pathlib import Path

from laneway.core.errors import SetupError
from laneway.core.text import decode_text

MAX_SECRET_BYTES = 1 << 20

_COMMENT = re.compile(r"(?<!\S)#")


def read_bounded(path: Path, max_bytes: int, waits_for_writer: bool = True) -> bytes:
    """Reads a file. Without `waits_for_writer`, a named pipe that nothing writes to is empty."""
    flags = 0 if waits_for_writer else os.O_NONBLOCK
    try:
        with open(path, "rb", opener=lambda name, mode: os.open(name, mode | flags)) as file:
            os.set_blocking(file.fileno(), True)
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None
    if len(content) > max_bytes:
        raise SetupError(f"{path}: the file may be at most {max_bytes >> 20} MiB")
    return content


def read_secret_file(path: Path, owner: str) -> str:
    """Returns a file's text, however an editor encoded it."""
    try:
        return decode_text(read_bounded(path, MAX_SECRET_BYTES, waits_for_writer=False), "replace")
    except SetupError as error:
        raise SetupError(f"{owner}: {error}") from None


def read_keys(
    variable: str | None, file: Path | None, owner: str, may_be_empty: bool = False
) -> list[str]:
    """Returns the variable's key, then the file's, which has one on each line."""
    keys = []
    if variable:
        if not (key := os.environ.get(variable, "").strip()):
            raise SetupError(f"{owner}: the environment variable {variable} is not set")
        keys.append(key)
    if file:
        lines = read_secret_file(file, owner).splitlines()
        listed = [key for line in lines if (key := _COMMENT.split(line, 1)[0].strip())]
        if not (listed or may_be_empty):
            raise SetupError(f"{owner}: {file} has no key")
        keys += listed
    if not all(key.isascii() and key.isprintable() for key in keys):
        raise SetupError(f"{owner}: a key has characters that a header cannot hold")
    return keys


def tls_context(
    purpose: ssl.Purpose, ca: Path | None, cert: Path | None, key: Path | None, owner: str
) -> ssl.SSLContext:
    """Builds a TLS context from PEM files. With a `ca`, it trusts that alone."""
    try:
        context = ssl.create_default_context(purpose, cafile=ca)
    except OSError as error:
        raise SetupError(f"{owner}: {ca}: {_why(error, 'it has no PEM certificate')}") from None
    try:
        if cert:
            context.load_cert_chain(cert, key, password="")  # Or OpenSSL would ask at the terminal.
    except OSError as error:
        cause = _why(error, "they are not a PEM certificate and its key, with no passphrase")
        raise SetupError(f"{owner}: {cert} and {key}: {cause}") from None
    return context


def _why(error: OSError, if_malformed: str) -> str:
    return if_malformed if isinstance(error, ssl.SSLError) else str(error.strerror)
