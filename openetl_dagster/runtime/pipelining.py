"""Lets code that is written for one table run for many, in as few round trips as one table takes.

Each table's call runs until it needs an answer from a server. When all calls are waiting, their requests go out
together. All of it happens in the caller's thread.
"""

from collections.abc import Callable, Hashable, Iterable
from contextvars import copy_context
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet

T = TypeVar("T")
R = TypeVar("R")
RequestT = TypeVar("RequestT", bound=Hashable)


class _Call(greenlet):
    pass


def request(send: Callable[[list[RequestT]], list[R]], one: RequestT) -> R:
    """`send` answers a list of requests in one round trip. Equal requests of several calls are sent once."""
    if isinstance(call := getcurrent(), _Call) and call.parent is not None:
        answer: R = call.parent.switch(send, one)
        return answer
    return send([one])[0]


def pipelined(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Like `map`. The calls must not depend on each other's order, and the first error ends all of them."""
    if len(items := list(items)) < 2 or isinstance(getcurrent(), _Call):
        return list(map(function, items))
    calls = [_Call(function) for _ in items]
    for call in calls:
        call.gr_context = copy_context()
    # What each call gets when it goes on: first its item, and then the answer to its request.
    given: dict[_Call, Any] = dict(zip(calls, items, strict=True))
    results: dict[_Call, R] = {}
    while given:
        waiting: dict[Any, dict[Hashable, list[_Call]]] = {}
        for call, value in given.items():
            returned = call.switch(value)
            if call.dead:
                results[call] = returned
            else:
                send, one = returned
                waiting.setdefault(send, {}).setdefault(one, []).append(call)
        given = {}
        for send, requests in waiting.items():
            for askers, answer in zip(requests.values(), send(list(requests)), strict=True):
                given |= dict.fromkeys(askers, answer)
    return [results[call] for call in calls]
