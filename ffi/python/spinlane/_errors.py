"""The exceptions and warnings. The common kinds are also the built-in exception that a caller would expect."""

from __future__ import annotations

import sys
import warnings
from types import FrameType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._native import Completion


class Error(Exception):
    """A call was refused, or an operation failed."""

    __module__ = "spinlane"

    kind: str = ""
    """The engine's name for the failure, such as `"Stale"` or `"TooSmall"`."""
    completion: Completion | None = None
    """What is known of a failed operation: the length that was needed, or a handler's status."""

    def __reduce__(self) -> tuple[object, ...]:
        # A completion means nothing in another process.
        return make, (self.kind, str(self), None)


class ArgumentError(Error, ValueError):
    """`InvalidArgument`, `Mismatch`, `TooLarge` or `TooSmall`."""

    __module__ = "spinlane"


class PeerError(Error, ConnectionError):
    """`Incompatible`, `PeerGone`, `Protocol`, `Rejected` or `Unreachable`."""

    __module__ = "spinlane"


class Timeout(Error, TimeoutError):
    """`TimedOut`."""

    __module__ = "spinlane"


_CLASSES: dict[str, type[Error]] = {
    **dict.fromkeys(["InvalidArgument", "Mismatch", "TooLarge", "TooSmall"], ArgumentError),
    **dict.fromkeys(["Incompatible", "PeerGone", "Protocol", "Rejected", "Unreachable"], PeerError),
    "TimedOut": Timeout,
}


def make(kind: str, text: str, completion: Completion | None) -> Error:
    error = _CLASSES.get(kind, Error)(text)
    error.kind, error.completion = kind, completion
    return error


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def warn(text: str) -> None:
    """Blames the first caller outside this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and _package_of(frame) == "spinlane":
        frame, level = frame.f_back, level + 1
    warnings.warn(text, RuntimeWarning, stacklevel=level)


def warn_of_unmarked_export() -> None:
    """A consumer has asked for a capsule from before DLPack 1.0, which cannot say that a tensor is read-only."""
    consumer = sys._getframe().f_back
    # torch has no read-only tensors, so a newer capsule would change nothing there.
    if consumer is None or _package_of(consumer) != "torch":
        warn("the tensor is read-only, which this consumer's DLPack cannot say; writing to it ends the process")
