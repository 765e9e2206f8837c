"""A new version of a file that leaves out the bytes which the old version has, for its store to copy."""

from typing import NamedTuple


class Gap(NamedTuple):
    # Where the bytes belong in the new file, and where they are in the old one.
    start: int
    old_start: int
    length: int

    @property
    def end(self) -> int:
        return self.start + self.length

    def within(self, start: int, end: int) -> "Gap | None":
        """The part of it that lies in this range of the new file."""
        start, end = max(start, self.start), min(end, self.end)
        return Gap(start, self.old_start + start - self.start, end - start) if start < end else None
