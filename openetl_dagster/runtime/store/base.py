"""The interface of the project store."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager

from openetl_dagster.runtime.locks import current_observer, wait_for

STORE_VERSION = 1
# Set where runs take turns on several machines.
STORE_URL = "OPENETL_STORE_URL"


class ProjectStore(ABC):
    """Texts by space and key. Safe for threads and processes. A write is durable when it returns."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def get(self, space: str, keys: Collection[str] | None = None) -> dict[str, str]:
        """Those that are there. None means all."""

    @abstractmethod
    def sizes(self, space: str) -> list[tuple[str, int]]:
        """Each key, with the length of its text."""

    @abstractmethod
    def has(self, space: str) -> bool: ...

    @abstractmethod
    def put(self, space: str, values: Mapping[str, str | None]) -> None:
        """All or nothing. None removes a key."""

    @abstractmethod
    def clear(self, space: str) -> None: ...

    @abstractmethod
    def reserve(self, name: str, seconds: float, *, delay: float = 0) -> float:
        """Books the next free `seconds` of a timeline, no sooner than `delay` from now. Gives the wait for them."""

    @abstractmethod
    def try_lock(self, name: str, held: ExitStack) -> bool:
        """It lasts until `held` closes or the process dies."""

    @contextmanager
    def lock(self, *names: str, what: str = "a credential that both use") -> Iterator[None]:
        """Waits for any one of them. `what` is for the user, if that takes long."""
        with ExitStack() as held:

            def try_any() -> bool:
                return any(self.try_lock(name, held) for name in names)

            wait_for(try_any, what, current_observer(), silent_for=30, pause=0.01)
            yield
