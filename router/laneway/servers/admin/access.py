"""Decides who may see tenants, their spending and recent requests at the admin port."""

import asyncio
from typing import Literal

from laneway.config.schema import Config
from laneway.core.errors import Unauthenticated
from laneway.policy.tenants import Tenants, authorization_in
from laneway.servers.http.exchange import Exchange
from laneway.servers.http.origins import refuse_other_sites

#: `full` shows everything. The others hide what concerns callers, and say how to see it.
Access = Literal["full", "needs_key", "needs_admin"]


async def access_of(exchange: Exchange, config: Config) -> Access:
    """Raises `Forbidden` for another site's page, and `Unauthenticated` for a wrong key."""
    authorization = authorization_in(exchange.headers)
    has_key = config.admin and authorization.lower().startswith("bearer ")
    if has_key:  # The key is read now, so that a supervisor of workers also follows its file.
        keys = await asyncio.to_thread(Tenants, (), config.admin)
        if keys.is_admin(authorization):
            return "full"
    # `*` lets any page call the API. It does not let any page watch the other callers.
    refuse_other_sites(exchange, config.cors.origins - {"*"})
    if exchange.peer.is_local:
        return "full"
    if has_key:
        raise Unauthenticated("the admin key is not valid")
    if config.admin:
        return "needs_key"
    knows_callers = config.tenants or (config.tls and config.tls.client_ca)
    return "needs_admin" if knows_callers else "full"
