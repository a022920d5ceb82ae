"""What an operator sets in `kv_connector_extra_config`: where the daemon is, and whose it may be."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Settings:
    socket: str
    allow_users: tuple[int, ...]

    @classmethod
    def parse(cls, extra_config: Mapping[str, Any]) -> Settings:
        if unknown := sorted(set(extra_config) - {"socket", "allow_users"}):
            raise ValueError(f"SpinlaneCacheConnector has no setting {unknown[0]!r}; it has socket, allow_users")
        socket, users = extra_config.get("socket"), extra_config.get("allow_users", [])
        if not isinstance(socket, str) or not socket:
            raise ValueError(f"SpinlaneCacheConnector's socket is {socket!r}; give that of `spinlane cache serve`")
        if not isinstance(users, list) or not all(type(user) is int and 0 <= user < 2**32 for user in users):
            raise ValueError(f"SpinlaneCacheConnector's allow_users is {users!r}; give a list of numeric user ids")
        return cls(socket, tuple(users))
