"""One rank's weights in the store: taking the lock, storing them if they are not there, and mapping them.

`_checkpoint` is imported only where it is used, which a restart does not reach.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.distributed import get_world_group
from vllm.model_executor.model_loader.weight_cache.utils import record_external_weight_charge
from vllm.utils.torch_utils import set_default_torch_dtype

import spinlane

from .._log import logger
from .._weights import UnknownWeightsError, checkpoint_digest
from . import _read_only
from ._built import Built
from ._key import Key, differences, settings_key
from ._settings import NAME, Settings, check_supported
from ._tensors import View, bind

# The names in the store's metadata.
_KEY, _VIEWS, _BUILT, _BYTES = "vllm.key", "vllm.views", "vllm.built", "vllm.bytes"

_RETRY_SECONDS = 0.2

_Value = TypeVar("_Value")


def _from_all_ranks(value: _Value) -> list[_Value]:
    world = get_world_group()
    values = [value] * world.world_size
    if world.world_size > 1:
        torch.distributed.all_gather_object(values, value, group=world.cpu_group)
    return values


class RankWeights:
    """All ranks of a server make theirs at the same time. It then holds a reader's lock, except while it sleeps."""

    def __init__(self, config: VllmConfig, settings: Settings) -> None:
        check_supported(config)
        self._config, self._timeout = config, settings.timeout_seconds
        self._settings_key, self._is_asleep = settings_key(config), False
        if config.device_config.device_type == "cuda":
            self._device = torch.device("cuda", torch.cuda.current_device())
            self._socket = spinlane.find_store(settings.socket, str(self._device), timeout=self._timeout)
        else:
            parallel = config.parallel_config
            index = parallel.data_parallel_index * parallel.world_size + parallel.rank % parallel.world_size
            self._device = torch.device("cpu")
            self._socket = f"{settings.socket}.{index}" if index else settings.socket

        self._key()  # A checkpoint that cannot be used must not cost the store its weights.
        locks = self._lock_in_turns(may_replace=False)
        if None in locks:
            from . import _checkpoint

            # Nor must a model that will be refused.
            self._store.close()
            _checkpoint.check_storable(config, self._device)
            locks = self._lock_in_turns(may_replace=True)
        if "write" in locks:
            self._load(self._store.lock == "write")

    def charge(self) -> int:
        """Enters the weights' bytes in the worker's budget, and returns them."""
        size = int(self._store_metadata[_BYTES])
        record_external_weight_charge(self._socket, size)
        return size

    def build_model(self) -> nn.Module:
        config, metadata = self._config, self._store_metadata
        views = [View(*fields) for fields in json.loads(metadata[_VIEWS])]
        with set_default_torch_dtype(config.model_config.dtype), ThreadPoolExecutor(1) as thread:
            # The driver maps the weights without the GIL, while the constructor runs.
            mapped = thread.submit(self._store.tensors)
            model = _read_only.new_model(config)
            modules = dict(model.named_modules(remove_duplicate=False))
            Built(*json.loads(metadata[_BUILT])).check(modules)
            parameters = bind(modules, views, mapped.result())
            _read_only.prepare_layers(modules, parameters, config.model_config, self._device)
        _read_only.refuse_updates(model)
        logger.info("Mapped %d tensors from the store at %r", len(views), self._socket)
        return model.eval()

    def sleep(self) -> None:
        if self._is_asleep:
            return
        try:
            self._store.metadata()
        except spinlane.Error as error:
            logger.warning("The weights stay mapped, since the store at %r has gone: %s", self._socket, error)
            return
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        self._store.sleep()
        self._is_asleep = True

    def wake(self) -> None:
        if self._is_asleep:
            try:
                self._store.wake(timeout=self._timeout)
            except spinlane.Error as error:
                raise RuntimeError(
                    f"{NAME}: the store at {self._socket!r} does not have this server's weights any more: {error}. "
                    "Restart the server, or wake it again once another has stored them"
                ) from error
            self._is_asleep = False

    def _lock_in_turns(self, *, may_replace: bool) -> list[str | None]:
        """Gives every rank's lock."""
        world, lock = get_world_group(), None
        sockets = _from_all_ranks(os.path.realpath(self._socket))
        # In the order of the sockets, or two servers could each hold a lock that the other waits for.
        for rank in sorted(range(world.world_size), key=sockets.__getitem__):
            if rank == world.rank_in_group:
                lock = self._lock(may_replace)
            if world.world_size > 1:
                world.barrier()
        return _from_all_ranks(lock)

    def _lock(self, may_replace: bool) -> str | None:
        """Becomes a reader of this rank's weights, or else the writer. None says that the store has other weights."""
        deadline = None
        while True:
            self._store = store = self._enter()
            if store.lock == "write":
                return "write"
            self._store_metadata = store.metadata()
            stored = json.loads(self._store_metadata.get(_KEY, "{}"))
            differing = differences(self._key(), stored)
            if not differing:
                return "read"
            store.close()
            if not may_replace:
                return None
            which = f"differ in {', '.join(differing)}" if stored else "vLLM did not store"
            if deadline is None:
                logger.warning("Replacing the weights at %r, which %s", self._socket, which)
                deadline = time.monotonic() + self._timeout
            try:
                # A writer that waited would keep readers out, and would clear what a server like this one had stored.
                self._store = spinlane.Store(self._socket, "write", timeout=0)
                if self._is_unchanged():
                    return "write"
                self._store.close()
            except spinlane.Timeout:
                if time.monotonic() >= deadline:
                    raise RuntimeError(
                        f"{NAME}: another server uses the store at {self._socket!r} for weights which {which}. "
                        "Stop it, or start the daemon with --keep-last-commit. If it has that option, another server "
                        "is still loading: raise timeout_seconds"
                    ) from None
            time.sleep(_RETRY_SECONDS)

    def _is_unchanged(self) -> bool:
        """A daemon that keeps its last commit may have got these very weights just before it granted the write."""
        try:
            with spinlane.Store(self._socket, "read", timeout=0) as reader:
                return reader.metadata() == self._store_metadata
        except spinlane.Timeout:
            return True

    def _enter(self) -> spinlane.Store:
        try:
            store = spinlane.Store(self._socket, "write-if-empty", timeout=self._timeout)
        except spinlane.Timeout:
            # Loading takes as long as it takes, and a writer that dies gives up its lock.
            logger.info("Waiting for the writer of the store at %r, or for its daemon to answer", self._socket)
            store = spinlane.Store(self._socket, "write-if-empty")
        if store.device != str(self._device):
            raise ValueError(f"{NAME}: the store at {self._socket!r} is on {store.device}, and not on {self._device}")
        return store

    def _key(self) -> Key:
        """It is taken anew each time, since this server or another may have downloaded more of the checkpoint."""
        config, model, load = self._config, self._config.model_config, self._config.load_config
        with contextlib.suppress(UnknownWeightsError):
            return self._settings_key | {"checkpoint": checkpoint_digest(config, model, load).hex()}
        from . import _checkpoint

        _checkpoint.default_loader(load).download_model(model)
        try:
            return self._settings_key | {"checkpoint": checkpoint_digest(config, model, load).hex()}
        except UnknownWeightsError as error:
            raise ValueError(f"{NAME} cannot tell this model's weights from others: {error}") from None

    def _load(self, is_writer: bool) -> None:
        """Every rank loads if any must, since quantising may need them all."""
        from . import _checkpoint

        logger.info("Loading the checkpoint for the store at %r", self._socket)
        loaded = _checkpoint.load(self._config, self._device)
        if is_writer:
            # This key has the files that the loading downloaded, and is refused if any has changed meanwhile.
            size = sum(storage.numel() for storage in loaded.storages.values())
            described = {_KEY: self._key(), _VIEWS: loaded.views, _BUILT: loaded.built, _BYTES: size}
            self._store_metadata = {name: json.dumps(value) for name, value in described.items()}
            loaded.move_to(self._store)
            self._store.load({}, self._store_metadata)
        del loaded
        torch.accelerator.empty_cache()
        # A server that is killed now leaves all of its stores filled, or none.
        get_world_group().barrier()
        if is_writer:
            self._store.commit()
            self._store.wake(timeout=self._timeout)
            if self._store.metadata() != self._store_metadata:
                raise RuntimeError(f"{NAME}: another writer has replaced the weights at {self._socket!r} at once")
