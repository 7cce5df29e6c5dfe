"""A server on loopback that stands in for Vertex, Bedrock and Azure, and issues their tokens."""

import asyncio
import json
import re
from dataclasses import dataclass

from aiohttp import web
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from tests.support.backend import words
from tests.support.claude import message, text

AWS_KEYS = {"AKIDEXAMPLE": "aws-secret-one", "AKIDROTATED": "aws-secret-two"}
BEDROCK_KEY = "bedrock-api-key-secret"


@dataclass
class Seen:
    path: str
    headers: dict
    body: dict


class Cloud:
    def __init__(self):
        self.seen, self.grants = [], []
        #: The tokens and AWS key ids that it accepts.
        self.valid = {BEDROCK_KEY, *AWS_KEYS}
        self.issues_valid = True
        self.token_refusal = self.refusal = None
        self.may_issue = asyncio.Event()
        self.may_issue.set()

    async def start(self, ssl):
        app = web.Application()
        app.router.add_get("/{tenant}/v2.0/.well-known/openid-configuration", self._discovery)
        app.router.add_post("/{start:.*}token", self._token)
        app.router.add_route("*", "/{path:.*}", self._api)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        for context in (None, ssl):
            await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=context).start()
        (_, port), (_, tls_port) = self._runner.addresses
        self.url, self.tls_url = f"http://127.0.0.1:{port}", f"https://127.0.0.1:{tls_port}"
        return self

    async def stop(self):
        self.may_issue.set()
        await self._runner.cleanup()

    async def _discovery(self, request):
        base = f"{self.tls_url}/{request.match_info['tenant']}"
        routes = {"authorization_endpoint": f"{base}/authorize", "token_endpoint": f"{base}/token"}
        return web.json_response(routes | {"issuer": f"{base}/v2.0"})

    async def _token(self, request):
        self.grants.append(dict(await request.post()))
        token = f"secret-token-{len(self.grants)}"
        await self.may_issue.wait()
        if self.token_refusal:
            return web.json_response(self.token_refusal, status=400)
        if self.issues_valid:
            self.valid.add(token)
        return web.json_response(
            {"access_token": token, "token_type": "Bearer", "expires_in": 3600}
        )

    async def _api(self, request):
        body, given = await request.read(), request.headers.get("authorization", "")
        if given.startswith("AWS4"):
            if problem := self._wrong_signature(request, body):
                return web.json_response({"message": problem}, status=403)
        elif given.removeprefix("Bearer ") not in self.valid:
            return web.json_response([{"error": {"message": f"Bad {given}"}}], status=401)
        if request.method == "GET":
            return web.json_response({"message": "Not found"}, status=404)
        if self.refusal:
            return web.json_response({"message": self.refusal[1]}, status=self.refusal[0])
        fields = json.loads(body)
        if not fields["messages"]:
            return web.json_response({"message": "at least one message is required"}, status=400)
        headers = {name.lower(): value for name, value in request.headers.items()}
        self.seen.append(Seen(request.raw_path, headers, fields))
        is_chat = request.path.endswith("/chat/completions")
        events = words("Hi.") if is_chat else message(text("Hi."))
        return web.Response(body=b"".join(events), content_type="text/event-stream")

    def _wrong_signature(self, request, body):
        """Signs again what arrived, as AWS does."""
        key, region, service, names, signature = re.fullmatch(
            r"\S+ Credential=(\w+)/\d+/(.+)/(.+)/aws4_request, SignedHeaders=(.+), Signature=(.+)",
            request.headers["authorization"],
        ).groups()
        if key not in self.valid:
            return "The security token included in the request is expired"
        if region != "us-east-1":
            return "Credential should be scoped to a valid region."
        headers = {name: request.headers[name] for name in names.split(";")}
        again = AWSRequest(request.method, self.url + request.raw_path, headers, body)
        again.context["timestamp"] = request.headers["x-amz-date"]
        signer = SigV4Auth(Credentials(key, AWS_KEYS[key]), service, region)
        canonical = signer.canonical_request(again)
        if signer.signature(signer.string_to_sign(again, canonical), again) != signature:
            return f"The request signature we calculated does not match. It was: {canonical}"
        return None
