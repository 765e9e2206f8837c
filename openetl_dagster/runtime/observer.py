"""Receives a run's progress and messages."""


class Observer:
    """Ignores everything by default. Calls may come from any thread."""

    def progress(self, rows: int, expected: int | None) -> None:
        pass

    def waiting(self, what: str) -> None:
        """Called while a run waits for a lock. Raise here to stop waiting."""
        self.info(f"Waiting for another run to finish with {what}.")

    def retrying(self, message: str) -> None:
        self.warning(message)

    def info(self, message: str) -> None:
        pass

    def warning(self, message: str) -> None:
        pass
