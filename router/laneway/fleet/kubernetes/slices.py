"""The parts of an EndpointSlice that matter here, and which members a Service's slices name."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

from laneway.core.hosts import address_of
from laneway.core.pools import Member


class Metadata(Struct, rename="camel"):
    name: str = ""
    resource_version: str = ""


class Port(Struct):
    """In a Service, the port that callers use. In a slice, the pods' own, under the same name."""

    name: str | None = None
    port: int | None = None
    protocol: str | None = None

    @property
    def is_tcp(self) -> bool:
        return self.protocol in (None, "TCP")


class _Conditions(Struct, frozen=True):
    ready: bool | None = None
    serving: bool | None = None
    terminating: bool | None = None


class _Reference(Struct, frozen=True):
    name: str = ""
    uid: str = ""


class _Endpoint(Struct, rename="camel"):
    addresses: list[str]
    conditions: _Conditions = _Conditions()
    target_ref: _Reference | None = None


class Slice(Struct):
    metadata: Metadata
    endpoints: list[_Endpoint] | None = None
    ports: list[Port] | None = None

    def tcp_ports(self) -> dict[str, int]:
        return {
            each.name or "": each.port for each in self.ports or () if each.port and each.is_tcp
        }


class _Listing(NamedTuple):
    """One mention of a pod. The least of a pod's listings is the one to use."""

    is_ipv6: bool
    is_unready: bool
    member: Member


def ready_members(slices: Iterable[Slice], port_name: str, usual_port: int) -> list[Member]:
    """Returns one member for each pod that is ready and is not terminating.

    A pod is in two slices if it has both kinds of address, and for a moment when it is moved.
    Its IPv4 address is preferred. It is terminating if either slice says so, as that is final.
    """
    pods: dict[_Reference | Member, _Listing] = {}
    terminating = set()
    for each in slices:
        if not (port := each.tcp_ports().get(port_name)):
            continue
        for endpoint in each.endpoints or ():
            if not endpoint.addresses or address_of(address := endpoint.addresses[0]) is None:
                continue  # A slice may also hold host names, which Kubernetes itself ignores.
            member, said = Member(address, 0 if port == usual_port else port), endpoint.conditions
            pod = endpoint.target_ref or member
            # With `publishNotReadyAddresses`, every pod is `ready`, and only `serving` tells.
            listing = _Listing(":" in address, False in (said.ready, said.serving), member)
            pods[pod] = min(listing, pods.get(pod, listing))
            if said.terminating:
                terminating.add(pod)
    # Two addresses that name no pod may be one server's, so only one kind of those is used.
    has_ipv4 = not all(each.is_ipv6 for each in pods.values())
    return [
        each.member
        for pod, each in pods.items()
        if not (each.is_unready or pod in terminating)
        and not (each.is_ipv6 and has_ipv4 and isinstance(pod, Member))
    ]
