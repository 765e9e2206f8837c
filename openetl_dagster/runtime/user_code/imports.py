"""Imports a project's own modules. A process has one `sys.modules`, so only one project is active at a time."""

import hashlib
import sys
import threading
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any


@dataclass
class _Project:
    directory: str
    # The project's modules, while another project is active.
    saved_modules: dict[str, ModuleType] = field(default_factory=dict)
    # The modules that were loaded before the project became active. `leave` must not remove them.
    found_modules: set[str] = field(default_factory=set)

    def enter(self) -> None:
        self.found_modules = set(sys.modules)
        sys.path.insert(0, self.directory)
        sys.modules.update({name: module for name, module in self.saved_modules.items() if name not in sys.modules})

    def leave(self) -> None:
        new = set(sys.modules) - self.found_modules
        own = {name for name in new if "." not in name and _is_in(sys.modules[name], self.directory)}
        self.saved_modules = {name: sys.modules.pop(name) for name in new if name.partition(".")[0] in own}
        if self.directory in sys.path:
            sys.path.remove(self.directory)


_projects: dict[str, _Project] = {}
_current: _Project | None = None
_lock = threading.RLock()


def use_project(directory: str) -> None:
    """From here on, `import` looks in this project's folder first, and sees no other project's modules."""
    global _current
    if _current is None or _current.directory != directory:
        with _lock:
            if _current:
                _current.leave()
            _current = _projects.setdefault(directory, _Project(directory))
            _current.enter()


def resolve(reference: str, directory: str) -> Any:
    """Imports `module:name` for the project in that folder."""
    with _lock:
        use_project(directory)
        top = reference.partition(":")[0].partition(".")[0]
        loaded, own = sys.modules.get(top), PathFinder.find_spec(top, [directory])
        if loaded is None or own is None or not own.has_location or _is_in(loaded, directory):
            return resolve_name(reference)
        # The process already has another module of this name, so the project's goes into a package of its own.
        package = ModuleSpec(f"_openetl_{hashlib.sha256(directory.encode()).hexdigest()[:12]}", None)
        package.submodule_search_locations = [directory]
        sys.modules.setdefault(package.name, module_from_spec(package))
        return resolve_name(f"{package.name}.{reference}")


def _is_in(module: ModuleType, directory: str) -> bool:
    """Whether this top-level module or package lies directly in the folder."""
    attributes = getattr(module, "__dict__", {})
    places = attributes.get("__path__") or filter(None, [attributes.get("__file__")])
    return any(Path(place).parent.resolve() == Path(directory).resolve() for place in places)
