"""Acting when someone else imports a module."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(module: str, act: Callable[[], None]) -> None:
    """Acts now if the module has been imported, and otherwise as soon as it is."""
    if module in sys.modules:
        act()
    else:
        sys.meta_path.insert(0, ImportWatcher(module, lambda name: act() if name == module else None))


class ImportWatcher:
    """An entry of `sys.meta_path` that reports the name of a package, and of each module in it, after it has run."""

    def __init__(self, package: str, on_imported: Callable[[str], None]) -> None:
        self._package, self._on_imported = package, on_imported

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if self._package not in (name, name.rpartition(".")[0]):
            return None
        # Only the later finders, since an earlier one may have asked this one in the same way.
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _ReportingLoader(spec, self._on_imported)  # type: ignore[assignment]
                return spec
        return None


class _ReportingLoader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: ModuleSpec, on_imported: Callable[[str], None]) -> None:
        self._spec, self._on_imported = spec, on_imported
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._on_imported(self._spec.name)
