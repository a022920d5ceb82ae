"""The keys of a request's blocks, which are equal in every process.

vLLM's own block hashes depend on its hash algorithm, on `PYTHONHASHSEED` and on pickle, and know an adapter only by its
name and path.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections import defaultdict

from vllm.v1.request import Request

from .._model import digest
from ._messages import Adapter, Chain

_TOKEN_BYTES = 4
# vLLM tags the hashes that it has made itself, and may put an adapter's before them.
_HASH_OF_CONTENT = re.compile("([0-9a-f]+:)?content:")


class Keys:
    """There is a key at the end of each `unit` of tokens. It also covers the `lookahead` that a draft's KV sees."""

    def __init__(self, request: Request, adapter: Adapter | None, epoch: str, unit: int, lookahead: int) -> None:
        self._request, self._unit, self._lookahead = request, unit, lookahead
        self._root = digest(epoch, request.cache_salt or None, adapter and adapter.digest.hex()).encode()
        self._keys: list[bytes] = []
        self._media: dict[int, bytes] = defaultdict(bytes)
        self._first_unhashed = 2**63
        for feature in request.mm_features:
            place = feature.mm_position
            index = max(0, place.offset - lookahead) // unit
            self._media[index] += json.dumps([feature.identifier, place.offset, place.length]).encode()
            # A client that names its media may use the name for others at another server, or after a restart.
            if not _HASH_OF_CONTENT.match(feature.identifier):
                self._first_unhashed = min(self._first_unhashed, place.offset)

    def covered(self, tokens: int) -> int:
        """How many of the first `tokens` have a key."""
        known: int = min(tokens, self._request.num_tokens, self._first_unhashed)
        return max(0, known - self._lookahead) // self._unit * self._unit

    def join(self, block_size: int, places: range) -> bytes:
        """The keys of the blocks at those places of a block table."""
        units = block_size // self._unit
        self._extend(places.stop * units)
        return b"".join(self._keys[(places.start + 1) * units - 1 : places.stop * units : units])

    def chain(self, group: int, block_size: int, places: range, block_ids: list[int]) -> Chain:
        parent = self.join(block_size, range(places.start - 1, places.start)) if places.start else None
        return Chain(group, self.join(block_size, places), block_ids, parent)

    def _extend(self, count: int) -> None:
        if count <= len(self._keys):
            return
        key = self._keys[-1] if self._keys else self._root
        stride, length = self._unit * _TOKEN_BYTES, (self._unit + self._lookahead) * _TOKEN_BYTES
        with memoryview(self._request._all_token_ids).cast("B") as tokens:
            for index in range(len(self._keys), count):
                start = index * stride
                key = hashlib.sha256(key + tokens[start : start + length] + self._media.get(index, b"")).digest()
                self._keys.append(key)
