"""The contract suite's cases for random histories."""

import os
from collections.abc import Collection, Sequence

import pytest

from openetl_dagster.testing.merge.history import SETUPS, History
from openetl_dagster.testing.merge.player import Player
from openetl_dagster.testing.merge.source import SourceTable
from openetl_dagster.testing.rig import Rig


class MergeCases:
    # Each setup plays one history for each seed. A history has that many rounds of changes, each with a run.
    history_setups: Collection[str] = tuple(SETUPS)
    history_seeds: Sequence[int] = (0,)
    history_rounds = 5
    # The share of the runs that are killed.
    history_kills = 0.35 if hasattr(os, "fork") else 0

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "setup_name" in metafunc.fixturenames:
            metafunc.parametrize("setup_name", self.history_setups)

    def test_random_histories_agree_with_the_model(self, rig: Rig, setup_name: str) -> None:
        skip_unless_playable(rig, setup_name)
        for seed in self.history_seeds:
            history = History(setup_name, seed, target=type(self).__name__, kills=self.history_kills)
            Player(rig, history, SourceTable(rig.folder)).play(list(history.steps(range(self.history_rounds))))


def skip_unless_playable(rig: Rig, setup_name: str) -> None:
    mode = SETUPS[setup_name].mode
    rig.needs("upload", "replace" if mode == "replace" else "append" if mode == "append" else "upsert")
    # A service that rows are sent to cannot be read back.
    if not rig.adapter.capabilities.keeps_state or rig.adapter.capabilities.sends:
        pytest.skip(f"{rig.adapter.id} keeps no state")
