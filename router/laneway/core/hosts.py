"""Tells from a host's name or address alone how far away it is. Nothing is looked up."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

IpAddress = IPv4Address | IPv6Address

_PRIVATE_DOMAINS = (".local", ".localhost", ".internal", ".svc", ".lan", ".home.arpa")
# A NAT64 gateway sends these on to the IPv4 address in their last 32 bits.
_NAT64 = ip_network("64:ff9b::/96")


def address_of(host: str) -> IpAddress | None:
    """Returns the address that a host spells, or the IPv4 address within it. None for a name."""
    try:
        address = ip_address(host)
    except ValueError:
        return None
    if isinstance(address, IPv4Address):
        return address
    if address in _NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address


def is_loopback(host: str) -> bool:
    """Whether a host is a loopback address or `localhost`."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower().rstrip(".") == "localhost"


def is_private(host: str) -> bool:
    """Whether a host is plainly not on the internet.

    It is if its address is not a public one, or if its name has no dot or is under a domain that
    is kept for private networks.
    """
    if address := address_of(host):
        return not address.is_global or address.is_multicast
    name = host.lower().rstrip(".")
    return "." not in name or name.endswith(_PRIVATE_DOMAINS)
