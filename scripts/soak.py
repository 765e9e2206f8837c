"""`make soak`: plays the contract suite's random histories for as long as asked, and kills most of their runs.

This is a pytest plugin, so it finds the targets and starts their servers just as the contract suite does.
"""

import faulthandler
import itertools
import secrets
import sys
import time
from collections import Counter, defaultdict
from random import Random

import pytest

from openetl_dagster.testing.merge.cases import skip_unless_playable
from openetl_dagster.testing.merge.history import SETUPS, History
from openetl_dagster.testing.merge.player import Player
from openetl_dagster.testing.merge.source import SourceTable
from tests.support.histories import PostgresTable

CASE = "test_random_histories_agree_with_the_model"
ROUNDS, KILLED_SHARE = 12, 0.8
# A target's share of the kills is 1, unless it is slow or merges just as Parquet does.
SHARES = {"mongo": 0.25, "elasticsearch": 0.35, "s3": 0.5, "csv": 0.4} | dict.fromkeys(
    ("json", "jsonlines", "xml", "excel"), 0.2
)
COLUMNS = ("kills", "before", "during", "after", "unknown", "green runs", "resumed runs", "cells", "wrong cells")
LEGEND = (
    "before, after: the target had all its old rows, or all the new ones. during: it had some of each, which only a\n"
    "target with no atomic commit may. unknown: old and new were equal, or the target was left unread for the next run."
)
_SHARE = pytest.StashKey[tuple[int, float]]()
_HANG_SECONDS = 900


def pytest_addoption(parser):
    option = parser.getgroup("soak").addoption
    option("--kills", type=int, default=200, help="How many kills must hit a running sync.")
    option("--minutes", type=float, help="Run for about this long instead.")
    option("--seed", type=int, help="The first seed of each target and setup. By default a random one.")
    option("--replay", type=int, metavar="ROUNDS", help="Play just the seed's own history, for this many rounds.")
    option("--targets", type=names, help="Contract classes without `Test`, such as postgres,s3. By default all.")
    option("--setups", type=names, help=f"Some of {','.join(SETUPS)}. By default all.")


def names(text):
    return text.lower().split(",")


def target_of(item):
    return item.cls.__name__.removeprefix("Test").lower()


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        config.option.seed = config.workerinput["seed"]
        return
    if config.option.seed is None:
        config.option.seed = secrets.randbelow(10**9)
    config.pluginmanager.register(Report(config))


def pytest_configure_node(node):
    node.workerinput["seed"] = node.config.option.seed


def pytest_pycollect_makeitem(obj):
    # A class may play fewer setups in the test suite.
    if hasattr(obj, CASE):
        obj.history_setups = tuple(SETUPS)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    option = config.option
    items[:] = [item for item in items if item.originalname == CASE]
    for given, known in ((option.targets, {target_of(item) for item in items}), (option.setups, set(SETUPS))):
        if unknown := set(given or ()) - known:
            raise pytest.UsageError(f"Unknown: {', '.join(unknown)}. Choose from {', '.join(sorted(known))}.")
    items[:] = [
        item
        for item in items
        if target_of(item) in (option.targets or [target_of(item)])
        and item.callspec.params["setup_name"] in (option.setups or SETUPS)
    ]
    shares = [SHARES.get(target_of(item), 1) for item in items]
    workers = getattr(config, "workerinput", {}).get("workercount", 1)
    # Rounding the running total makes the items' kills add up to the number that was asked for.
    totals = [0, *(round(total / sum(shares) * option.kills) for total in itertools.accumulate(shares))]
    for item, share, (low, high) in zip(items, shares, itertools.pairwise(totals), strict=True):
        seconds = (option.minutes or 0) * 60 * min(workers * share / sum(shares), 1)
        item.stash[_SHARE] = (0 if option.minutes else high - low, seconds)
    items[:] = [item for item in items if any(item.stash[_SHARE]) or option.replay]


@pytest.fixture(scope="session", autouse=True)
def soak_source(postgres_cluster):
    return postgres_cluster.database()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Takes the place of the case's own body."""
    skip_unless_playable(pyfuncitem.funcargs["rig"], pyfuncitem.funcargs["setup_name"])
    option, (kills, seconds), counts = pyfuncitem.config.option, pyfuncitem.stash[_SHARE], Counter()
    deadline = time.monotonic() + seconds
    pyfuncitem.user_properties.append(("soak", (target_of(pyfuncitem), pyfuncitem.funcargs["setup_name"])))

    def goes_on(further_kills=0):
        return counts["kills"] + further_kills < kills or time.monotonic() < deadline

    try:
        if option.replay:
            play(pyfuncitem, option.seed, option.replay, counts, lambda _: True)
        for seed in itertools.takewhile(lambda _: not option.replay and goes_on(), itertools.count(option.seed)):
            play(pyfuncitem, seed, ROUNDS, counts, goes_on)
    finally:
        pyfuncitem.user_properties.append(("counts", dict(counts)))
    return True


def play(item, seed, most_rounds, counts, goes_on):
    rig, name, target = item.funcargs["rig"], item.funcargs["setup_name"], target_of(item)
    dice = Random(f"{target}/{name}/{seed}/source").random()
    source = PostgresTable(rig.folder, item.funcargs["soak_source"]) if dice < 0.5 else SourceTable(rig.folder)
    # A sync waits a second for an open transaction, so few histories have them.
    history = History(name, seed, kills=KILLED_SHARE, target=target, late_commits=dice < 0.1)
    player, played = Player(rig, history, source, delays_kills=True), 0

    def rounds():
        nonlocal played
        while played < most_rounds and (not played or goes_on(player.counts["kills"])):
            played += 1
            yield played - 1

    faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True, file=sys.__stderr__)
    try:
        player.play(history.steps(rounds()))
    except AssertionError as error:
        again = f'make soak ARGS="--targets {target} --setups {name} --seed {seed} --replay {played}"'
        raise pytest.fail.Exception(f"{error}\n\nTo play it again: {again}", pytrace=False) from None
    finally:
        faulthandler.cancel_dump_traceback_later()
        counts.update(player.counts)


class Report:
    """Adds up what the workers counted."""

    def __init__(self, config):
        self._seed, self._by_target, self._by_mode = config.option.seed, defaultdict(Counter), defaultdict(Counter)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and "counts" in (found := dict(report.user_properties)):
            target, name = found["soak"]
            mode = SETUPS[name].mode
            self._by_target[target].update(found["counts"] | {mode: found["counts"].get("kills", 0)})
            self._by_mode[mode].update(found["counts"])

    def pytest_terminal_summary(self, terminalreporter):
        total, write = sum(self._by_target.values(), Counter()), terminalreporter.write_line
        targets = {**dict(sorted(self._by_target.items())), "all": total}
        terminalreporter.section("soak")
        for title, rows, columns in (
            ("kills in mode", targets, sorted(self._by_mode)),
            ("target", targets, COLUMNS),
            ("mode", dict(sorted(self._by_mode.items())), COLUMNS),
        ):
            write(f"{title:<14}" + "".join(f"{name:>{max(len(name), 7) + 2}}" for name in columns))
            for label, counts in rows.items():
                write(f"{label:<14}" + "".join(f"{counts[name]:>{max(len(name), 7) + 2},}" for name in columns))
            write("")
        write(LEGEND)
        write(f"Seed {self._seed}: {total['kills']:,} kills, {total['cells']:,} cells, {total['wrong cells']:,} wrong.")
