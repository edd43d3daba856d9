"""Runs code when another package is imported, so that extending it does not require importing it."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def call_after_import(name: str, callback: Callable[[], object]) -> None:
    """Call `callback` once the module `name` has been imported, which may be now or never."""
    if sys.modules.get(name):
        callback()
    else:
        sys.meta_path.insert(0, _HookFinder(name, callback))


@dataclass(eq=False)
class _HookFinder:
    name: str
    callback: Callable[[], object]

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name == self.name:
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                if spec := finder.find_spec(name, path, target):
                    spec.loader = _HookLoader(spec.loader, self.callback)  # type: ignore[assignment]
                    return spec
        return None


@dataclass
class _HookLoader:
    loader: Any
    callback: Callable[[], object]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        self.callback()
