"""OAuth tokens for Google Cloud, from google-auth."""

from datetime import UTC
from functools import partial
from pathlib import Path
from time import time
from typing import Any

import google.auth
import msgspec
import requests
from google.auth.transport.requests import Request

from laneway.adapter import SetupError, read_secret_file
from laneway_backends.wire.credentials import FETCH_TIMEOUT_S, Credentials, Grant

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_USUAL_LIFE_S = 3600.0
_library: Any = google.auth  # Its functions have no types.


class GoogleCredentials(Credentials):
    vendor = "Google"
    advice = "check `credentials_file`, or without one, the application default credentials"
    loggers = ("google.auth", "google.oauth2")

    def __init__(self, file: Path | None) -> None:
        super().__init__()
        self._file = file

    def fetch(self, was_refused: bool) -> Grant:
        """Reads the file each time, so that a key can be replaced while the gateway runs."""
        with requests.Session() as session:
            request = partial(Request(session), timeout=FETCH_TIMEOUT_S)
            if self._file:
                info = _read_key(self._file)
                found, _ = _library.load_credentials_from_dict(info, _SCOPES, request=request)
            else:
                found, _ = _library.default(_SCOPES, request=request)
            found.refresh(request)
        found.apply(headers := dict[str, str]())
        expiry = found.expiry
        expires_at = expiry.replace(tzinfo=UTC).timestamp() if expiry else time() + _USUAL_LIFE_S
        return Grant(lambda *_: headers, expires_at, [found.token])


def _read_key(file: Path) -> dict[str, Any]:
    try:
        return msgspec.json.decode(read_secret_file(file, "credentials_file"), type=dict[str, Any])
    except ValueError:
        raise SetupError(f"{file} is not a JSON key file") from None
