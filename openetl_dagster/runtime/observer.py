"""Who is told about a run while it goes on."""


class Observer:
    """Hears nothing by default. Calls may come from any thread."""

    def progress(self, rows: int, expected: int | None) -> None:
        pass

    def waiting(self, what: str) -> None:
        """Raise here to give up instead."""
        self.info(f"Waiting for another run to finish with {what}.")

    def retrying(self, message: str) -> None:
        self.warning(message)

    def info(self, message: str) -> None:
        pass

    def warning(self, message: str) -> None:
        pass
