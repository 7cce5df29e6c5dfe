"""The checks that the HTTP and gRPC servers make before they spend time on a request."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from laneway.core.errors import GatewayError, InvalidRequest, Saturated
from laneway.core.objectives import OBJECTIVE_HEADERS, objective_in
from laneway.policy.classify import Classifier
from laneway.policy.tenants import Credential
from laneway.serving.open_requests import OpenRequests
from laneway.serving.pacing import RefusalPacer
from laneway.serving.permits import Permits
from laneway.serving.shedding import LoadShedder
from laneway.telemetry.record import RequestRecord


@dataclass(slots=True)
class AdmissionControl:
    permits: Permits
    shedder: LoadShedder
    classifier: Classifier
    open_requests: OpenRequests
    refusals: RefusalPacer

    def declared_in(self, headers: Mapping[str, str]) -> str:
        """Returns the class that a call's headers ask for, if any."""
        declared = headers.get("x-laneway-class", "")
        if not (declared or headers.keys().isdisjoint(OBJECTIVE_HEADERS)):
            with suppress(InvalidRequest):  # It is told so when it is read.
                return self.classifier.class_for(objective_in(headers))
        return declared

    def sheds(
        self, request_id: str, credential: Credential, declared: str, tier: str, is_urgent: bool
    ) -> bool:
        """Decides whether to refuse a request as `Saturated` before parsing it, and counts it if
        so.

        `declared` is the class that the request names, and `tier` is its `service_tier`.
        """
        name, likely_class = credential.name, self.classifier.guess(declared, tier, is_urgent)
        if verdict := self.shedder.refuses_unread(name, likely_class):
            self.open_requests.observers.shed(request_id, name, credential.key_id, verdict)
        return bool(verdict)

    def refused(self, request_id: str, credential: Credential, error: GatewayError) -> None:
        """Reports a request that its server turned away before it was read."""
        record = RequestRecord(request_id, monotonic(), credential.name, credential.key_id)
        self.open_requests.observers.request_started(record)
        record.failed(error)
        self.open_requests.observers.request_ended(record)

    async def before_refusal(self, credential: Credential, error: GatewayError) -> None:
        """Delays a refusal, so that callers who retry at once cannot use up the gateway's CPU."""
        if not (isinstance(error, Saturated) or self.open_requests.is_closed):
            await self.refusals.wait(credential.name)
