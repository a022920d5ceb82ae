"""The `kv_transfer_params` that a router carries from prefiller to decoder.

Whoever can call the decoder can write them. So an offer's key is a hash of a random nonce, the prompt and every other
parameter, and the decoder computes it again from its own prompt. Parameters that pass that check name either blocks
that were computed for this very prompt, or a key that nobody has offered.
"""

from __future__ import annotations

import hashlib
import secrets
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import torch
from vllm.v1.request import Request

from ._model import digest

_MAX_OWNERS = 1024


@dataclass(frozen=True)
class Stage:
    """One pipeline stage of a prefiller."""

    first_layer: int
    last_layer: int
    addresses: tuple[str, ...]
    """One for each tensor-parallel rank."""

    def has(self, layer: int) -> bool:
        return self.first_layer <= layer <= self.last_layer


@dataclass(frozen=True)
class Params:
    """One lease, which every worker of the prefiller offers under the same key."""

    key: str
    nonce: str
    fingerprint: str
    tokens: int
    lease_seconds: float
    stages: tuple[Stage, ...]

    @classmethod
    def new(cls, prompt: str, fingerprint: str, tokens: int, lease_seconds: float, stages: tuple[Stage, ...]) -> Params:
        params = cls("", secrets.token_hex(16), fingerprint, tokens, float(lease_seconds), stages)
        return replace(params, key=params._key_for(prompt))

    @classmethod
    def parse(cls, kv_transfer_params: Mapping[str, Any]) -> Params:
        """Raises `ValueError` unless they have the form that `to_dict` gives."""
        try:
            params: Params = msgspec.convert(kv_transfer_params.get("spinlane"), cls)
        except msgspec.ValidationError as error:
            raise ValueError(f"kv_transfer_params are not a SpinlaneConnector's: {error}") from None
        in_range = 0 < len(params.addresses) <= _MAX_OWNERS and 1 <= params.lease_seconds <= 86400
        if not in_range or len(params.key) != 32 or not all(stage.addresses for stage in params.stages):
            raise ValueError("kv_transfer_params have a value that is out of range")
        return params

    def to_dict(self) -> dict[str, Any]:
        return {"do_remote_prefill": True, "do_remote_decode": False, "spinlane": msgspec.to_builtins(self)}

    @property
    def addresses(self) -> list[str]:
        return [address for stage in self.stages for address in stage.addresses]

    def is_for(self, prompt: str) -> bool:
        return self.key == self._key_for(prompt)

    def _key_for(self, prompt: str) -> str:
        return digest(prompt, msgspec.to_builtins(replace(self, key="")))


def has_flag(request: Request, name: str) -> bool:
    params = request.kv_transfer_params
    return isinstance(params, Mapping) and bool(params.get(name))


def prompt_digest(request: Request) -> str:
    """Covers all that a request's KV depends on, and the salt that keeps tenants apart."""
    content = hashlib.sha256(array("q", request.prompt_token_ids or ()))
    if request.prompt_embeds is not None:
        content.update(request.prompt_embeds.contiguous().view(torch.uint8).numpy().tobytes())
    return digest(
        content.hexdigest(),
        request.num_prompt_tokens,
        request.prompt_is_token_ids,
        request.cache_salt,
        request.lora_request and request.lora_request.lora_name,
        [(item.identifier, item.mm_position.offset) for item in request.mm_features or ()],
    )
