"""Finds the keys that only one of two tables has. Only those in ranges whose checksums differ leave the servers."""

from dataclasses import dataclass, replace
from functools import partial
from random import SystemRandom
from typing import Any

import pyarrow as pa

from openetl_dagster.sql.checksums import Expression, Sides, SummedRows
from openetl_dagster.types.columns import INSTANTS, family, is_number_text, type_name

# Up to this many keys are read at once, which takes one round trip where ranges take two more.
_FEW_KEYS = 5000
# The most keys, of both sides together, that are held in memory.
_MOST_LISTED_KEYS = 400_000
# Each round splits the ranges that still differ: how many consecutive integers stay together, and into how many ranges.
# Those are primes, so that keys with a regular step still spread evenly.
_ROUNDS = ((64, 32749), (8, 32719), (1, 32717))

Key = tuple[Any, ...]


@dataclass(frozen=True)
class UnmatchedKeys:
    """Integers are numbers, and other values are the database's text."""

    # Those that only the source has, among the rows that were expected in the target.
    missing: set[Key]
    # Those that only the target has.
    extra: set[Key]


def can_compare(source: SummedRows, target: SummedRows) -> bool:
    """Integers are the same everywhere. Other types are spelled and hashed alike only in one kind of database."""
    is_same_kind = isinstance(target.session, type(source.session))

    def is_alike(ours: pa.Field, theirs: pa.Field) -> bool:
        kind = family(ours.type)
        is_plain = kind in ("text", "uuid", *INSTANTS) and not is_number_text(ours)
        is_same_type = is_same_kind and type_name(ours) == type_name(theirs)
        return kind == family(theirs.type) and (kind == "integer" or (is_plain and is_same_type))

    can_sum = source.session.sums_keys and target.session.sums_keys
    return can_sum and len(source.fields) == len(target.fields) and all(map(is_alike, source.fields, target.fields))


def unmatched_keys(sides: Sides, expected: str, loaded: str) -> UnmatchedKeys | None:
    """None if so much differs that ranges would save nothing.

    Both conditions are on the source's rows: those whose absence from the target is reported, and those that syncs
    read. Leaving the others out of the sums keeps ranges equal, and their keys still do not count as deleted.
    """
    if found := _unmatched(sides, expected, _FEW_KEYS):
        return found
    are_integers = all(family(field.type) == "integer" for field in sides.source.fields)
    hash_of = _integer_hash(len(sides.source.fields)) if are_integers else _key_hash
    for run, count in _ROUNDS:
        range_of: Expression = partial(_integer_range, run, count) if are_integers else partial(_hashed_range, count)
        ranges = replace(sides, source=sides.source.where(loaded)).ranges(range_of, hash_of)
        if not ranges.differing:
            return UnmatchedKeys(set(), set())
        if None in ranges.differing:
            break
        sides = sides.within(range_of, ranges.differing)
        if ranges.differing.total() <= _MOST_LISTED_KEYS:
            return _unmatched(sides, expected, _MOST_LISTED_KEYS)
        if len(ranges.differing) > ranges.equal:
            break
    return None


def _listed(sides: Sides, expected: str, most: int) -> list[list[Key]]:
    """The source's keys end in whether they are expected."""

    def columns(side: SummedRows) -> str:
        as_text = side.session.key_text
        values = [_number(side, one) if family(one.type) == "integer" else as_text(one) for one in side.fields]
        return ", ".join([*values, f"CASE WHEN {expected} THEN 1 ELSE 0 END"] if side is sides.source else values)

    return sides.rows(columns, f"LIMIT {most + 1:d}")


def _unmatched(sides: Sides, expected: str, most: int) -> UnmatchedKeys | None:
    ours, theirs = _listed(sides, expected, most)
    if max(len(ours), len(theirs)) > most:
        return None
    held = set(theirs)
    missing = {key for row in ours if row[-1] and (key := row[:-1]) not in held and None not in key}
    held.difference_update(row[:-1] for row in ours)
    return UnmatchedKeys(missing, held)


def _number(side: SummedRows, field: pa.Field) -> str:
    return f"({side.session.comparable(field, ordered=False)})"


def _integer_range(run: int, count: int, side: SummedRows) -> str:
    """Runs of keys are dealt out to the ranges in turn. So new serial keys fall in few, and no bounds are needed."""
    span = run * count
    # No partial result is negative, which an unsigned column could not hold.
    runs = (f"({key} % {span} + {span} - {key} % {run})" for key in (_number(side, one) for one in side.fields))
    return f"({' + '.join(runs)}) % {span}"


def _integer_hash(columns: int) -> Expression:
    """A hash of about 60 bits in arithmetic that every database does alike, and that never overflows 64 bits.

    In a sum of keys, or of any polynomial of them, deletes and inserts can cancel out. So one factor is the remainder
    of a division by the scrambled key. The constants are new for each comparison, so no set of keys is always unlucky.
    """
    draw = SystemRandom().randrange

    def scrambling() -> Expression:
        modulus = draw(2**31, 2**31 + 2**29) | 1
        terms = [(draw(2**32, 2**32 + 2**31), draw(1, 2**29 // columns)) for _ in range(columns)]

        def scrambled(side: SummedRows) -> str:
            pairs = zip(side.fields, terms, strict=True)
            products = (f"({_number(side, one)} % {modulus} + {shift}) * {factor}" for one, (shift, factor) in pairs)
            return f"(({' + '.join(products)}) % {modulus})"

        return scrambled

    first, second, dividend = scrambling(), scrambling(), draw(2**62, 2**63)
    return lambda side: f"{first(side)} * ({dividend} % ({second(side)} + 1))"


def _key_hash(side: SummedRows) -> str | None:
    return side.session.key_hash(side.fields)


def _hashed_range(count: int, side: SummedRows) -> str:
    return f"abs({_key_hash(side)} % {count})"
