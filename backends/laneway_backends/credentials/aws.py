"""AWS's credentials and signatures, from botocore."""

from collections.abc import Mapping
from time import time
from typing import Any

from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import RefreshableCredentials
from botocore.session import Session

from laneway.adapter import SetupError
from laneway_backends.wire.credentials import Credentials, Grant

# botocore renews its own before they expire, and tells only whether they last for a given time.
_LIVES_S = (600, 120, 30, 5)


class AwsCredentials(Credentials):
    vendor = "AWS"
    advice = "check AWS_ACCESS_KEY_ID, AWS_PROFILE or the role, or set AWS_BEARER_TOKEN_BEDROCK"
    loggers = ("botocore",)

    def __init__(self, service: str, region: str) -> None:
        super().__init__()
        self._service, self._region = service, region
        self._found: Any = None

    def fetch(self, was_refused: bool) -> Grant:
        if was_refused or not self._found:
            self._found = Session().get_credentials()
        if not (found := self._found):
            raise SetupError(f"none were found; {self.advice}")
        keys = found.get_frozen_credentials()
        signer = SigV4Auth(keys, self._service, self._region)

        def sign(method: str, url: str, headers: Mapping[str, str], body: bytes) -> dict[str, str]:
            signer.add_auth(request := AWSRequest(method, url, dict(headers), body))
            return {k.lower(): v for k, v in request.headers.items() if k not in headers}

        can_expire = isinstance(found, RefreshableCredentials)
        life_s = next((s for s in _LIVES_S if not (can_expire and found.refresh_needed(s))), 1)
        return Grant(sign, time() + life_s, [each for each in keys[:3] if each])
