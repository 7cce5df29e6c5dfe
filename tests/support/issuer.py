"""An OpenID Connect issuer on loopback, which signs tokens and counts the fetches of its keys."""

import asyncio
import json
import time

import jwt
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec


class Issuer:
    def __init__(self):
        self.keys = {"first": ec.generate_private_key(ec.SECP256R1())}
        self.fetches, self.is_up, self.discovery = 0, True, {}
        #: A fetch of the keys waits for it.
        self.answers = asyncio.Event()
        self.answers.set()

    async def __aenter__(self):
        app = web.Application()
        app.router.add_get("/.well-known/openid-configuration", self._discovery)
        app.router.add_get("/keys", self._keys)
        self._runner = web.AppRunner(app)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        self.settings = {"issuer": self.url, "audience": "laneway"}
        return self

    async def __aexit__(self, *_):
        self.answers.set()
        await self._runner.cleanup()

    def rotate(self, name):
        self.keys = {name: ec.generate_private_key(ec.SECP256R1())}

    def token(self, kid=None, key=None, algorithm="ES256", **claims):
        """A claim that is given as None is left out."""
        kid = kid or next(iter(self.keys))
        usual = {"iss": self.url, "aud": "laneway", "exp": time.time() + 3600, "groups": ["a"]}
        claims = {name: value for name, value in (usual | claims).items() if value is not None}
        key = None if algorithm == "none" else key or self.keys.get(kid) or self.keys["first"]
        return jwt.encode(claims, key, algorithm, {"kid": kid})

    def key_set(self):
        kinds = {"EC": "ES256", "RS": "RS256", "Ed": "EdDSA"}
        listed = []
        for kid, key in self.keys.items():
            algorithm = jwt.get_algorithm_by_name(kinds[type(key).__name__[:2]])
            listed.append(algorithm.to_jwk(key.public_key(), as_dict=True) | {"kid": kid})
        return json.dumps({"keys": listed}, indent=1)

    async def _discovery(self, request):
        if "urllib" in request.headers["user-agent"]:  # As an issuer behind Cloudflare does.
            raise web.HTTPForbidden
        document = {"issuer": self.url, "jwks_uri": f"{self.url}/keys"} | self.discovery
        return web.json_response(document, status=200 if self.is_up else 503)

    async def _keys(self, _):
        self.fetches += 1
        await self.answers.wait()
        return web.Response(text=self.key_set())
