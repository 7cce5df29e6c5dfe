"""The `url` of a backend: its form, its scheme when it has a key, and whose server it is."""

import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, ValidationInfo

from laneway.adapter import is_private, split_url, url_for_key

_SECRET_KEYS = ("api_key_env", "api_key_file", "headers", "entra")


def plain_base_url(text: str, info: ValidationInfo, query: str = "") -> str:
    """Checks the URL to which `/chat/completions` is added. `query` is a pattern for its query."""
    parts = split_url(text)
    if "@" in parts.netloc or not re.fullmatch(query, parts.query) or parts.fragment:
        raise ValueError("a URL may not hold a password or a query; name a key with api_key_env")
    if parts.scheme not in ("http", "https"):
        raise ValueError("expected an address such as http://gpu-a:8000")
    if not re.fullmatch(r"[!-~]+", parts.netloc + parts.path):
        raise ValueError("a URL may hold only ASCII, and no spaces")
    if info.data.get("tls") and "://" not in text:
        raise ValueError("begin it with https://, or `tls` has no effect")
    return url_for_key(text, any(map(info.data.get, _SECRET_KEYS)))


def with_version(path: str) -> str:
    return path if re.search(r"/v[0-9]", path) else f"{path}/v1"


def has_private_host(url: str) -> bool:
    return is_private(urlsplit(url).hostname or "")


def _base_url(text: str, info: ValidationInfo) -> str:
    parts = urlsplit(plain_base_url(text, info))
    path = re.sub(r"/(chat/completions|messages)$", "", parts.path)
    return parts._replace(path=with_version(path)).geturl()


def _cloud_url(text: str, info: ValidationInfo) -> str:
    url = _base_url(text, info)
    url_for_key(text, has_key=True)
    return url


def _has_known_owner(url: str, info: ValidationInfo) -> str:
    """Anyone can run an engine, so a public address does not show whose it is."""
    if (pool := info.data.get("pool")) and pool.is_kubernetes:  # Its host names a Service.
        return url
    if not has_private_host(url) and {"owned", "hosted"}.isdisjoint(info.data.get("labels", ())):
        raise ValueError(
            "this host is not plainly private; add `labels: [owned]` if the server is yours, "
            "or `labels: [hosted]` if prompts sent to it leave your organization"
        )
    return url


BaseUrl = Annotated[str, AfterValidator(_base_url)]
EngineUrl = Annotated[BaseUrl, AfterValidator(_has_known_owner)]
#: For a backend that is always sent credentials, though its settings may name none.
CloudUrl = Annotated[str, AfterValidator(_cloud_url)]
