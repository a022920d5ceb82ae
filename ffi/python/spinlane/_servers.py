"""The parts of the rpc server and of the store's client that are easier in Python."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar, overload
from weakref import WeakKeyDictionary

from . import _native
from ._errors import Error

if TYPE_CHECKING:
    import torch

Closable = TypeVar("Closable", bound="_Closing")
Module = TypeVar("Module", bound="torch.nn.Module")


class _Closing:
    if TYPE_CHECKING:

        def close(self) -> None: ...

    def __enter__(self: Closable) -> Closable:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class RpcServer(_native.RpcServer, _Closing):
    """Serves from when it is made. `for` and `async for` give its requests until it is closed."""

    __module__ = "spinlane"

    def __iter__(self) -> Iterator[_native.RpcRequest]:
        try:
            # No name holds a request, so one that the caller drops is answered at once.
            yield from iter(self.next, None)
        except Error as error:
            if error.kind != "Closed":
                raise

    async def __aiter__(self) -> AsyncIterator[_native.RpcRequest]:
        """For one task at a time."""
        loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
        while True:
            try:
                taken = [self.next(timeout=0)]
            except Error as error:
                if error.kind == "Closed":
                    return
                raise
            if taken[0] is not None:
                yield taken.pop()  # type: ignore[misc]
                continue
            is_readable.clear()
            loop.add_reader(self.fileno(), is_readable.set)
            try:
                await is_readable.wait()
            finally:
                loop.remove_reader(self.fileno())


class Store(_native.Store, _Closing):
    """A connection to a store's daemon, which holds a lock. Its tensors outlive it."""

    __module__ = "spinlane"

    _copied_commit = ""

    @functools.cached_property
    def _copies(self) -> WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage]:
        """Each private storage of a bound module, with the store's from which it was copied at `_copied_commit`."""
        return WeakKeyDictionary()

    def wake(self, *, timeout: float | str | None = None) -> None:
        """Puts the latest commit at the same addresses, or fails with `Stale` if its layout differs.

        If that is a newer commit, bound modules get its values in their private copies too.
        """
        super().wake(timeout=timeout)
        if self._copies and (commit := self._commit_id()) != self._copied_commit:
            for private, stored in self._copies.items():
                private.copy_(stored)
            self._copied_commit = commit

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Maps the model as torch tensors, with no copy. Those that were tied or overlapped share a storage.

        On the host a reader's write stays in its own process, until `sleep`. On a GPU a reader must never write.
        """
        import torch

        state: dict[str, torch.Tensor] = {}
        storages: dict[int, torch.Tensor] = {}
        for name, tensor, storage, strides in self._storage_views():
            dtype = getattr(torch, tensor.dtype)
            if not tensor.nbytes:
                state[name] = torch.empty(tensor.shape, dtype=dtype, device=tensor.device)
                continue
            # By way of bytes, since older versions of torch take no fp8 through DLPack.
            if (data := storages.get(first := storage.data_ptr())) is None:
                data = storages[first] = torch.from_dlpack(storage)
            start = tensor.data_ptr() - first
            size = (storage.nbytes - start) // dtype.itemsize * dtype.itemsize if strides else tensor.nbytes
            elements = (data if size == storage.nbytes else data[start : start + size]).view(dtype)
            if strides:
                state[name] = elements.as_strided(tensor.shape, [stride // dtype.itemsize for stride in strides])
            else:
                state[name] = elements.view(tensor.shape)
        return state

    @overload
    def bind(self, module: Module, *, private: Iterable[str] = (), shared: Iterable[str] = ()) -> Module: ...
    @overload
    def bind(  # type: ignore[overload-cannot-match, unused-ignore]
        self, module: Callable[[], Module], *, private: Iterable[str] = (), shared: Iterable[str] = ()
    ) -> Module: ...
    def bind(
        self, module: Callable[[], torch.nn.Module], *, private: Iterable[str] = (), shared: Iterable[str] = ()
    ) -> torch.nn.Module:
        """Makes the store's tensors the parameters of a torch module, with no copy, and returns the module.

        `module` may be a function that builds one, whose parameters then take no memory meanwhile. Ties are restored.
        Buffers are copied, since a model may write them. `private` names further tensors to copy, and `shared` those
        that need no copy, by patterns such as `"*.qweight"`.
        """
        from . import _modules

        self._copied_commit = self._commit_id()
        return _modules.bind(module, self.state_dict(), self.device, private, shared, self._copies)
