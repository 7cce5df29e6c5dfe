"""OpenAI's Files API, for batch files."""

from contextlib import aclosing
from typing import Any

from laneway.core.errors import InvalidRequest
from laneway.jobs.job import File
from laneway.jobs.service import Account
from laneway.protocols.form import MAX_OTHER_BYTES, READ_BYTES, Form
from laneway.servers.api.pages import listing, read_query
from laneway.servers.api.responder import Responder

MIN_KEEP_S, MAX_KEEP_S = 3600, 30 * 86_400


async def create(account: Account, responder: Responder) -> None:
    at_least_bytes = int(responder.exchange.headers.get("content-length", 0)) - MAX_OTHER_BYTES
    form, body = Form(responder.exchange.headers, "purpose"), responder.exchange.upload
    async with account.upload(at_least_bytes) as upload:
        while body and (data := await body.read(READ_BYTES)):
            await upload.write(form.feed(data))
        fields = dict(form.end())
        if fields.get("purpose", "").strip() != "batch":
            raise InvalidRequest("purpose must be `batch`", field="purpose")
        seconds = fields.get("expires_after[seconds]")
        keep_s = seconds and keep_seconds(seconds, "expires_after")
        file = await upload.finish(form.file_name or "", keep_s or None)
    responder.ok(_file_object(file))


async def list_files(account: Account, responder: Responder) -> None:
    query, limit = read_query(responder.exchange, usual=1000, most=10_000)
    limit = min(limit, 1000)  # More would hold up the event loop. `has_more` tells of the rest.
    newest = query.get("order") != "asc"
    files = await account.files(query.get("purpose", ""), query.get("after", ""), newest, limit + 1)
    responder.ok(listing([_file_object(file) for file in files], limit))


async def retrieve(account: Account, responder: Responder, file_id: str) -> None:
    responder.ok(_file_object(await account.file(file_id)))


async def delete(account: Account, responder: Responder, file_id: str) -> None:
    await account.delete_file(file_id)
    responder.ok({"id": file_id, "object": "file", "deleted": True})


async def content(account: Account, responder: Responder, file_id: str) -> None:
    exchange = responder.exchange
    headers = {"content-type": "application/octet-stream"}
    async with aclosing(account.content(await account.file(file_id))) as pieces:
        async for piece in pieces:
            if not exchange.begun:
                exchange.begin(headers)
            exchange.write(piece)
            await exchange.drained()
    exchange.end(b"")


def keep_seconds(seconds: object, field: str) -> int:
    text = str(seconds)
    if not (text.isdecimal() and len(text) < 10 and MIN_KEEP_S <= int(text) <= MAX_KEEP_S):
        cause = f"{field}.seconds must be from {MIN_KEEP_S} to {MAX_KEEP_S}"
        raise InvalidRequest(cause, field=field)
    return int(text)


def _file_object(file: File) -> dict[str, Any]:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.bytes,
        "created_at": int(file.created_at),
        "expires_at": int(file.expires_at),
        "filename": file.name,
        "purpose": file.purpose,
        "status": "processed",
    }
