"""How well the model in MODEL writes flows."""

from benchmarks import generation
from benchmarks.workloads.bench import Bench


def run(_: Bench) -> None:
    generation.main([])
