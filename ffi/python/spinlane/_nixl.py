"""Choosing the NIXL that `import nixl` gives, since a process can hold only one.

The package itself is not imported: that would import torch, and configure `logging` anew, which closes its handlers.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import importlib.util
import os
import sys
from pathlib import Path


def _is_loaded(name: str) -> bool:
    try:
        ctypes.CDLL(name, os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def _cuda_major() -> int | None:
    """The CUDA that `import nixl` would choose a wheel for. Versions without this helper ask torch."""
    try:
        major: int | None = importlib.import_module("nixl_meta_utils").detect_cuda_major()
    except (ImportError, AttributeError):
        version = getattr(getattr(sys.modules.get("torch"), "version", None), "cuda", None)
        major = int(version.split(".")[0]) if version else None
    return major


def _library_of(package: str) -> Path | None:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        return None
    library = Path(spec.origin).parent.with_name(f".{package}.mesonpy.libs") / "libnixl_capi.so"
    return library if library.is_file() else None


def load_library() -> None:
    """The engine takes a NIXL that is loaded already. If none is after this, it searches, and reports what is wrong."""
    if os.environ.get("SPINLANE_NIXL_LIB") or _is_loaded("libnixl.so"):
        return
    major = _cuda_major()
    # A NIXL that was built from source has its libraries in the package `nixl` itself.
    packages = ["nixl", *([f"nixl_cu{major}"] if major else ["nixl_cu13", "nixl_cu12"])]
    if library := next(filter(None, map(_library_of, packages)), None):
        # The wheel has its own libnl. If the system's verbs come in after it, the process crashes at exit.
        for name in ["libibverbs.so.1", str(library)]:
            with contextlib.suppress(OSError):
                ctypes.CDLL(name)
