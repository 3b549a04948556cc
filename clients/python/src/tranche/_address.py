"""One key for a network address, however it is written. These are the rules of the agent and the Go middleware."""

import re
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from ._model import Invalid

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

# One subscriber can use any address in a /64.
SUBSCRIBER_BITS = 64
# The last 32 bits of these are an IPv4 address: IPv4-mapped, and NAT64.
CARRIERS = (IPv6Network("::ffff:0:0/96"), IPv6Network("64:ff9b::/96"))

_HOST = re.compile(r"(?:\[(?P<inside>[^]]*)]|(?P<plain>[^:[]*))(?::(?P<port>[0-9]{1,5}))?")
_RANGE = re.compile(r"[0-9A-Fa-f:.]+/(0|[1-9][0-9]*)")


def _unwrap(network: Network) -> Network:
    if isinstance(network, IPv6Network) and any(map(network.subnet_of, CARRIERS)):
        return IPv4Network((network.network_address.packed[12:], network.prefixlen - 96))
    return network


def _parse_host(text: str) -> Address | None:
    host = text.strip()
    if match := _HOST.fullmatch(host):
        host = match["inside"] or match["plain"] or ""
        if int(match["port"] or 0) > 65535:
            return None
    try:
        return None if "/" in host else _unwrap(ip_network(ip_address(host.partition("%")[0]))).network_address
    except ValueError:
        return None


def _parse_range(text: str, *, strict: bool) -> Network:
    try:
        if _RANGE.fullmatch(text.strip()):
            return _unwrap(ip_network(text.strip(), strict=strict))
    except ValueError as error:
        raise Invalid(str(error)) from None
    raise Invalid(f"{text[:64]!r} is not an IP address")


def _key(address: Address) -> str:
    return str(address if address.version == 4 else IPv6Network((address, SUBSCRIBER_BITS), strict=False))


def address_key(text: str) -> str:
    """Returns an address's key, such as "192.0.2.7" or "2001:db8::/64". It may have a port, brackets or a zone."""
    if (address := _parse_host(text)) is not None:
        return _key(address)
    network = _parse_range(text, strict=False)
    if network.prefixlen < min(network.max_prefixlen, SUBSCRIBER_BITS):
        raise Invalid(f"{text!r} is a range of addresses, not one address")
    return _key(network.network_address)


class Proxies:
    """The peers whose X-Forwarded-For is believed."""

    def __init__(self, trusted: Iterable[str]) -> None:
        if isinstance(trusted, str):
            trusted = [trusted]
        self._networks = [
            _parse_range(text, strict=True) if (address := _parse_host(text)) is None else ip_network(address)
            for text in trusted
        ]

    def client_key(self, peer: str, forwarded_for: str) -> str:
        """The client is the last hop that is not trusted, or the first if all are.

        A hop that is no address is charged to the proxy that wrote it. A peer that is none is its own key.
        """
        if (client := _parse_host(peer)) is None:
            return peer or "unknown"
        for hop in reversed(forwarded_for.split(",")):
            if not any(client in network for network in self._networks) or (earlier := _parse_host(hop)) is None:
                break
            client = earlier
        return _key(client)
