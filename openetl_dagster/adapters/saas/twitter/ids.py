"""A post's id encodes its time. All bounds are sent as ids, since X does not allow ids and times together."""

import time
from datetime import UTC, datetime, timedelta

from pydantic import BaseModel

_EPOCH = datetime.fromtimestamp(1288834974, UTC) + timedelta(milliseconds=657)
_LOW_BITS = 22


class IdRange(BaseModel):
    """The ids between `above` and `below`. They are read newest first, over as many syncs as it takes."""

    above: int
    below: int
    # The first value of `below`. The next range starts there.
    top: int
    count: int = 0
    has_ended: bool = False
    # Whether `above` is only as far back as the first search could reach, and not a bound that the user set.
    is_open: bool = False
    # The previous range, if this range's posts were made while it was read. They count against its timeline cap.
    earlier: "IdRange | None" = None

    @property
    def is_read(self) -> bool:
        return self.has_ended or self.below <= self.above + 1


def now() -> datetime:
    return datetime.fromtimestamp(time.time(), UTC)


def first_id(moment: datetime) -> int:
    return max((moment - _EPOCH) // timedelta(milliseconds=1), 0) << _LOW_BITS


def time_of(id_: int) -> datetime:
    return _EPOCH + timedelta(milliseconds=id_ >> _LOW_BITS)
