"""Puts off the import of large libraries that other libraries import, and that most runs never use."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

import pyarrow as pa


def postpone_pandas() -> None:
    """pyarrow's first array imports pandas, only to rule out a Series. There can be none before pandas is imported.

    So that import is made to fail, which pyarrow remembers. It is told otherwise when anything else imports pandas.
    """
    if "pandas" in sys.modules or any(isinstance(one, _PandasFinder) for one in sys.meta_path):
        return
    sys.meta_path.insert(0, finder := _PandasFinder())
    try:
        pa.array([0])
    finally:
        finder.refused_thread = None


class _PandasFinder:
    def __init__(self) -> None:
        self.refused_thread: int | None = threading.get_ident()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "pandas":
            return None
        if self.refused_thread == threading.get_ident():
            raise ModuleNotFoundError(name=name)
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_tell_pyarrow(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    pa.table({}).to_pandas()

            spec.loader.exec_module = execute_and_tell_pyarrow  # type: ignore[method-assign]
        return spec


@contextmanager
def postponing(*modules: str) -> Iterator[None]:
    """Within this, `from module import name` gives a stand-in, which can be called and have its attributes read."""
    missing = [name for name in modules if name not in sys.modules]
    sys.modules.update({name: _PostponedModule(name) for name in missing})
    try:
        yield
    finally:
        for name in missing:
            del sys.modules[name]


class _PostponedModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _StandIn(f"{self.__name__}:{name}")


class _StandIn:
    def __init__(self, reference: str) -> None:
        self._reference = reference

    def __getattr__(self, name: str) -> Any:
        return getattr(resolve_name(self._reference), name)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return resolve_name(self._reference)(*arguments, **options)
