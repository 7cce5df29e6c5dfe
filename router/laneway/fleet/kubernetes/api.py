"""Reads from Kubernetes' API server, with a pod's service account or a kubeconfig.

No error here repeats a library's message, since those can quote a token or a kubeconfig.
"""

import os
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path

import httpx2
from lightkube import KubeConfig, SingleConfig
from lightkube.config.client_adapter import user_auth, verify_cluster
from lightkube.config.kubeconfig import DEFAULT_KUBECONFIG, SERVICE_ACCOUNT
from lightkube.config.models import User
from lightkube.core.exceptions import ConfigError
from msgspec.structs import replace

from laneway.core.errors import SetupError
from laneway.core.hosts import is_loopback

TIMEOUT_S = 5.0


class ApiError(Exception):
    """A call has failed. `status` is its HTTP status, or 0 if it had none."""

    def __init__(self, cause: str, status: int = 0) -> None:
        super().__init__(cause)
        self.status = status


class Api:
    """The credentials as they were when this was made. Making one reads files."""

    def __init__(self) -> None:
        kubeconfig = _kubeconfig()
        self._origin = f"the kubeconfig {kubeconfig}" if kubeconfig else "the pod's service account"
        try:
            config = _load(kubeconfig)
            self._user = user = config.user or User()
            if user.token_file:
                self._user = replace(user, token_file=str(config.abs_file(user.token_file)))
            self._auth = user_auth(self._user)
            self._tls = verify_cluster(config.cluster, user, config.abs_file)
            self._url = httpx2.URL(config.cluster.server)
        except ConfigError as error:  # These name only a file, a context or a kind of login.
            raise SetupError(f"{self._origin} cannot be used: {error}") from None
        except OSError as error:
            cause = "is not valid" if isinstance(error, ssl.SSLError) else "cannot be read"
            raise SetupError(f"{self._origin} cannot be used: a file of it {cause}") from None
        except Exception:
            raise SetupError(f"{self._origin} cannot be used: it is malformed") from None
        self.namespace = config.namespace.strip()
        self._may_use_proxy = bool(kubeconfig) and not is_loopback(self._url.host)

    def connect(self) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(
            base_url=self._url,
            verify=self._tls,
            trust_env=self._may_use_proxy,
            headers={"user-agent": "laneway", "accept-encoding": "identity"},
        )

    @asynccontextmanager
    async def get(
        self,
        client: httpx2.AsyncClient,
        path: str,
        query: Mapping[str, str | int],
        permission: str,
        silence_s: float = TIMEOUT_S,
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """Yields the body of a good reply, as it comes. `permission` is what the call needs."""
        # A token in a file is rotated, so it is read for each call.
        auth = user_auth(self._user) if self._user.token_file else self._auth
        timeout = httpx2.Timeout(TIMEOUT_S, read=silence_s)
        request = client.build_request("GET", path, params=query, timeout=timeout)
        try:
            reply = await client.send(request, auth=auth, stream=True)
        except httpx2.HTTPError as error:
            raise self._unreachable(error) from None
        except Exception:
            cause = "its token file or its credential command gave no token"
            raise ApiError(f"{self._origin} cannot be used: {cause}", 401) from None
        try:
            if reply.status_code != 200:
                raise self.refusal(reply.status_code, permission)
            yield reply.aiter_bytes()
        except httpx2.HTTPError as error:
            raise self._unreachable(error) from None
        finally:
            await reply.aclose()

    def refusal(self, status: int, permission: str) -> ApiError:
        causes = {
            401: f"Kubernetes rejects the credentials of {self._origin} (401); "
            f"it needs valid ones that may {permission}",
            403: f"{self._origin} lacks the permission to {permission} (403)",
        }
        other = f"Kubernetes answered {status} to a call to {permission}"
        return ApiError(causes.get(status, other), status)

    def _unreachable(self, error: httpx2.HTTPError) -> ApiError:
        if isinstance(error, httpx2.LocalProtocolError):
            return ApiError(f"{self._origin} cannot be used: its token is malformed", 401)
        if isinstance(error, httpx2.TimeoutException):
            cause = "does not answer"
        elif "CERTIFICATE_VERIFY_FAILED" in str(error):
            cause = f"has a certificate that {self._origin} does not trust"
        else:
            cause = "cannot be reached"
        return ApiError(f"Kubernetes' API server at {self._url.netloc.decode()} {cause}")


def _kubeconfig() -> Path | None:
    """Returns the kubeconfig to use, or None for the pod's service account."""
    listed = [Path(each) for each in os.environ.get("KUBECONFIG", "").split(os.pathsep) if each]
    if listed:
        return next(filter(os.path.exists, listed), listed[0])
    if "KUBERNETES_SERVICE_HOST" in os.environ and Path(SERVICE_ACCOUNT, "token").exists():
        return None
    if os.path.exists(usual := Path(DEFAULT_KUBECONFIG).expanduser()):  # noqa: PTH110
        return usual
    raise SetupError(
        "there are no credentials for Kubernetes; "
        "mount the pod's service account token, or set KUBECONFIG"
    )


def _load(kubeconfig: Path | None) -> SingleConfig:
    if kubeconfig:
        config = KubeConfig.from_file(kubeconfig).get()
    else:
        config = KubeConfig.from_service_account(SERVICE_ACCOUNT).get()
    assert config  # It raises when there is no current context.
    return config
