"""A line of a job as the dispatcher's `Caller`, and the result that is stored for it."""

from collections.abc import Callable
from time import monotonic
from typing import Any

import msgspec

from laneway.core.errors import GatewayError
from laneway.core.events import Reply, Route
from laneway.core.request import ONLY_MODEL, Call
from laneway.jobs.job import Job, Line, Result
from laneway.jobs.readers.endpoints import read_line_call
from laneway.jobs.readers.requests import with_parameters
from laneway.jobs.store.results import Answer
from laneway.policy.tenants import JOB_KEY_ID, Credential
from laneway.protocols.body import count_values
from laneway.protocols.statuses import error_body, status_and_headers
from laneway.protocols.writer import WholeWriter, one_line
from laneway.serving.caller import Caller
from laneway.serving.dispatcher import Dispatcher
from laneway.serving.permits import SMALL_BODY_BYTES


class LineCaller(Caller):
    logs_success = False

    def __init__(
        self, job: Job, line: Line, on_start: Callable[[], None], on_bill: Callable[[float], None]
    ) -> None:
        self.request_id = f"{job.id}-{line.number}"
        self.arrived_at = monotonic()
        self._body = with_parameters(line.body, job.batch)
        self._tenant, self._account = job.tenant, job.batch.account
        self._line, self._may_lack_model = line, job.batch.default_model == ONLY_MODEL
        self._on_start, self._on_bill = on_start, on_bill
        self._backend = ""

    async def send(self, dispatcher: Dispatcher) -> Reply:
        permits, body = dispatcher.permits, self._body
        tenant, account = permits.tenants.named(self._tenant), self._account
        is_limited = account in dispatcher.budgets.budgets  # Its key may have been forgotten.
        credential = Credential(tenant, JOB_KEY_ID, account=account if is_limited else "")
        with permits.enter(credential, len(body), True) as self.permit:
            if len(body) > SMALL_BODY_BYTES:
                await self.permit.before_parsing(body, count_values)
            if self._may_lack_model:
                self._name_model(dispatcher)
            try:
                return await dispatcher.serve(self)
            finally:
                self._on_bill(self.record.dollars)

    def read(self) -> Call:
        call, self._writer = read_line_call(self._line.endpoint, self._body, self.request_id)
        return call

    def started(self, route: Route) -> None:
        self._backend = route.backend
        self._on_start()

    def succeeded(self, reply: Reply) -> Answer:
        body = self._writer.whole(reply)
        if self._writer.media_type != WholeWriter.media_type:  # Such as subtitles.
            body = one_line({"text": body.decode()})
        self._backend = reply.route.backend
        result = self._result(self._response(200, body), None)
        return Answer(result, reply.finish.usage)

    def failed(self, error: GatewayError) -> Answer:
        status, body = status_and_headers(error)[0], error_body(error)
        result = self._result(self._response(status, body), self._error(error.code, str(error)))
        return Answer(result)

    def unasked(self, code: str, cause: str) -> Answer:
        return Answer(self._result(None, self._error(code, cause)))

    def _name_model(self, dispatcher: Dispatcher) -> None:
        """Supplies the gateway's only model, which was not known when the job was submitted."""
        fields, tenant = msgspec.json.decode(self._body), self.permit.tenant
        if fields["model"] == ONLY_MODEL:
            fields["model"] = dispatcher.fleet.only_model(tenant.models if tenant else None)
            self._body = msgspec.json.encode(fields)

    def _response(self, status: int, body: bytes) -> dict[str, Any]:
        return {"status_code": status, "request_id": self.request_id, "body": msgspec.Raw(body)}

    def _error(self, code: str, cause: str) -> dict[str, Any]:
        return {"code": code, "message": f"line {self._line.line}: {cause}"}

    def _result(self, response: dict[str, Any] | None, error: dict[str, Any] | None) -> Result:
        line, backend = self._line, self._backend
        fields = {
            "id": f"batch_req_{self.request_id.partition('_')[2]}",
            "custom_id": line.custom_id,
            "response": response,
            "error": error,
            "line": line.line,
            "backend": backend or None,
        }
        json = one_line(fields)
        return Result(line.number, line.line, line.custom_id, not error, backend, json)
