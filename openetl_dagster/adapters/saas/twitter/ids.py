"""A post's id starts with its time. So all bounds can be ids, which X does not let mix with times."""

import time
from datetime import UTC, datetime, timedelta

from pydantic import BaseModel

_EPOCH = datetime.fromtimestamp(1288834974, UTC) + timedelta(milliseconds=657)
_LOW_BITS = 22


class Stretch(BaseModel):
    """The ids between `above` and `below`, which are read from the top down, over as many syncs as it takes."""

    above: int
    below: int
    # Where `below` started, and so where the next stretch will.
    top: int
    count: int = 0
    has_ended: bool = False
    # Whether `above` is just as far as a first search could reach, and no bound that anyone chose.
    is_open: bool = False
    # The stretch before, if posts of this one were made while it was read, and so counted against its cap.
    earlier: "Stretch | None" = None

    @property
    def is_read(self) -> bool:
        return self.has_ended or self.below <= self.above + 1


def now() -> datetime:
    return datetime.fromtimestamp(time.time(), UTC)


def first_id(moment: datetime) -> int:
    return max((moment - _EPOCH) // timedelta(milliseconds=1), 0) << _LOW_BITS


def time_of(id_: int) -> datetime:
    return _EPOCH + timedelta(milliseconds=id_ >> _LOW_BITS)
