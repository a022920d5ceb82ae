"""What an operator sets in `kv_connector_extra_config`: where to listen, where to connect, and the lease's length."""

from __future__ import annotations

import ipaddress
import os
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

_HOST = r"(?P<host>[A-Za-z0-9][A-Za-z0-9._-]*|\[[0-9A-Fa-f:.]+\])"
_PORT = r":(?P<port>[0-9]{1,5})"
_SETTING = re.compile(f"{_HOST}(?:{_PORT})?")
# Clients supply addresses, so only the two forms that a prefiller makes are accepted.
_NETWORK_ADDRESS = re.compile(f"auto://{_HOST}{_PORT}")
_LOCAL_ADDRESS = re.compile("shm://vllm-[0-9a-f]{16}")


@dataclass(frozen=True)
class Settings:
    address: str | None = None
    allowed_hosts: list[str] | None = None
    lease_seconds: float = 30.0

    @classmethod
    def parse(cls, extra_config: Mapping[str, Any]) -> Settings:
        names = [field.name for field in fields(cls)]
        if unknown := sorted(set(extra_config) - set(names)):
            raise ValueError(f"SpinlaneConnector has no setting {unknown[0]!r}; it has {', '.join(names)}")
        return cls(**extra_config)

    def __post_init__(self) -> None:
        address, hosts, seconds = self.address, self.allowed_hosts, self.lease_seconds
        if address is not None and not (isinstance(address, str) and _SETTING.fullmatch(address)):
            raise ValueError(f"SpinlaneConnector's address is {address!r}; give HOST or HOST:PORT")
        if hosts is not None and not (isinstance(hosts, list) and all(map(_is_host_or_network, hosts))):
            raise ValueError(f"SpinlaneConnector's allowed_hosts is {hosts!r}; give a list of hosts or networks")
        if type(seconds) not in (int, float) or not 1 <= seconds <= 86400:
            raise ValueError(f"SpinlaneConnector's lease_seconds is {seconds!r}; give a number from 1 to 86400")

    @property
    def has_network_address(self) -> bool:
        match = _SETTING.fullmatch(self.address or "")
        return match is not None and not _is_loopback(match["host"])

    @property
    def pulls_from_other_hosts(self) -> bool:
        """A client chooses the prefiller, and a peer over NIXL can write the whole cache. So the operator must have
        said whom to trust: hosts by name, those that prove a token, or all that reach an address."""
        if self.allowed_hosts is not None:
            return not all(map(_is_loopback, self.allowed_hosts))
        return has_token() or self.has_network_address

    def listen_address(self, worker_index: int) -> str:
        match = _SETTING.fullmatch(self.address or "")
        if match is None:
            return f"shm://vllm-{secrets.token_hex(8)}"
        port = int(match["port"] or 0)
        return f"auto://{match['host']}:{port + worker_index if port else 0}"

    def objection_to(self, address: str) -> str | None:
        """Why a decoder may not connect there. Names are not resolved, and a local address counts as 127.0.0.1."""
        if match := _NETWORK_ADDRESS.fullmatch(address):
            host = match["host"]
        elif _LOCAL_ADDRESS.fullmatch(address):
            host = "127.0.0.1"
        else:
            return f"{address[:100]!r} is not a prefiller's address"
        if self.allowed_hosts is None or any(_covers(allowed, host) for allowed in self.allowed_hosts):
            return None
        return f"{host} is not among the allowed_hosts"


def has_token() -> bool:
    return "SPINLANE_TOKEN" in os.environ


def _network(text: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network | None:
    try:
        return ipaddress.ip_network(text.strip("[]"), strict=False)
    except ValueError:
        return None


def _is_loopback(entry: str) -> bool:
    network = _network(entry)
    return entry.lower() == "localhost" if network is None else network.is_loopback


def _is_host_or_network(entry: object) -> bool:
    return isinstance(entry, str) and (_network(entry) is not None or re.fullmatch(_HOST, entry) is not None)


def _covers(allowed: str, host: str) -> bool:
    network, address = _network(allowed), _network(host)
    if network is None or address is None:
        return allowed.lower() == host.lower()
    return address.network_address in network
