"""Reads table.txt, and chooses routes from it."""

from dataclasses import dataclass, field, replace
from pathlib import Path


@dataclass(frozen=True)
class Route:
    set: str = field(compare=False)
    source: str
    target: str
    data: str
    size: float
    run: str
    distance: str
    interface: str
    option: str
    against: tuple[str, ...] = field(compare=False)
    goals: tuple[str, ...] = field(compare=False)

    @property
    def name(self) -> str:
        """Given to `--only`, it chooses this route."""
        words = [f"{self.source}-{self.target}", self.data, f"x{self.size:g}", self.run, self.distance, self.interface]
        return ",".join([*words, self.option or "plain"])

    @property
    def pipeline(self) -> "Route":
        """What the runs of one pipeline have in common."""
        return replace(self, run="")

    def matches(self, choices: list[str]) -> bool:
        """Whether it has all the words of any choice."""
        words = {self.set, self.source, self.target, family(self.data), *self.name.split(","), *self.goals}
        return any(words.issuperset(choice.split(",")) for choice in choices)


def family(data: str) -> str:
    """The data set that `data` is a part of."""
    return next((name for name in ("orders", "tpch", "held-out") if data.startswith(name)), data)


def read_routes() -> list[Route]:
    lines = Path(__file__).with_name("table.txt").read_text("utf-8").splitlines()
    names, *rows = [line.split() for line in lines if line and not line.startswith("#")]
    routes = []
    for row in rows:
        cells = {name: cell.removeprefix("-") for name, cell in zip(names, row, strict=True)}
        lists = {name: tuple(filter(None, cells[name].split(","))) for name in ("against", "goals")}
        routes.append(Route(**cells | lists | {"size": float(cells["size"])}))
    return routes
