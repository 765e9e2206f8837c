"""One output, with the inputs that its flow may read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from openetl_dagster.config.columns import ColumnDefinition
from openetl_dagster.config.credentials.vault import Vault
from openetl_dagster.config.flows import FLOW_FOLDER, OutputDefinition
from openetl_dagster.config.problems import suggest
from openetl_dagster.core.plan import Plan, Side
from openetl_dagster.runtime.connections.pool import SOURCE_CONNECTIONS
from openetl_dagster.types.errors import AdapterError, ErrorCode, invalid_config

if TYPE_CHECKING:
    from openetl_dagster.config.pipeline import Connector
    from openetl_dagster.flows.engine import Walk
    from openetl_dagster.flows.model import Flow


class NotReadyError(AdapterError):
    """Something else has to run first."""

    def __init__(self, message: str) -> None:
        super().__init__(message, ErrorCode.NOT_FOUND)


@dataclass(frozen=True)
class Input:
    name: str
    description: str | None
    columns: Mapping[str, ColumnDefinition]
    # Its source and steps. None if it is read back from what `writer` wrote.
    reader: Plan | None = None
    # The pipeline or output that writes it. A pipeline's tables may be unknown until it has run.
    writer_id: str | None = None
    writer: Plan | None = None

    @property
    def types(self) -> dict[str, str]:
        return {name: column.type for name, column in self.columns.items()}

    @property
    def side(self) -> "Side[Connector] | None":
        return self.reader.source if self.reader else self.writer.target if self.writer else None

    @property
    def connections(self) -> int:
        """The most that are open while it is read. A table is read back beside its target's own connection."""
        return SOURCE_CONNECTIONS + (self.reader is None)


@dataclass(frozen=True)
class Inputs:
    """All that the flows of one project can read."""

    directory: Path
    open_vault: Callable[[], Vault]
    at_path: Callable[[str], Input]
    declared: dict[str, Input] = field(default_factory=dict)
    outputs: dict[str, Input] = field(default_factory=dict)

    def find(self, reference: str) -> Input:
        """By an input's name, an output's name, or a path."""
        if found := self.declared.get(reference) or self.outputs.get(reference):
            return found
        path = (self.directory / reference).resolve()
        if not (path.suffix or "/" in reference or path.is_file()):
            raise invalid_config(f'there is no input "{reference}". {suggest(reference, self.declared | self.outputs)}')
        for one in (*self.declared.values(), *self.outputs.values()):
            if one.side and one.side.claim == ("file", None, str(path)):
                return one
        return self.at_path(reference)


@dataclass
class Job:
    name: str
    definition: OutputDefinition
    inputs: Inputs
    # The inputs that a new flow may read: those that are not made from this output.
    offered: dict[str, Input] = field(default_factory=dict)
    # The flow as its file last stood.
    _known: "tuple[bytes, Flow] | None" = field(default=None, repr=False)

    @property
    def types(self) -> dict[str, str]:
        return self.definition.file_schema.types

    @property
    def flow_path(self) -> Path:
        return self.inputs.directory / (self.definition.flow or f"{FLOW_FOLDER}/{self.name}.yaml")

    @property
    def flow(self) -> "Flow | None":
        """None while it has no file. Raises ConfigError."""
        from openetl_dagster.flows.model import read_flow

        if not self.flow_path.exists():
            return None
        content = self.flow_path.read_bytes() if self.flow_path.is_file() else b""
        if self._known is None or self._known[0] != content:
            self._known = content, read_flow(self.flow_path)
        return self._known[1]

    @property
    def reads(self) -> list[Input]:
        """What its flow reads or, while it has none, may come to."""
        if (flow := self.flow) is None:
            return list(self.offered.values())
        return list({one.name: one for one in map(self.inputs.find, flow.reads)}.values())

    def resolve(self, reference: str) -> tuple[str, dict[str, str]]:
        found = self.inputs.find(reference)
        return found.name, found.types

    def check(self, flow: "Flow") -> "tuple[Walk, Mapping[str, frozenset[tuple[str, str]]]]":
        """The walk without data, and for each column of the output those of inputs that go into it."""
        from openetl_dagster.flows.engine import Walk
        from openetl_dagster.flows.model import Bind, Union, by_position

        walk = Walk(flow, self.resolve, None, self.inputs.directory)
        walk.run()
        origins = walk.output(self.types).origins
        renamed = {
            (one.name, name): (one.name, own)
            for _, step in flow.operations
            if isinstance(step, Bind | Union) and (one := self.inputs.find(step.right_file_path))
            for name, own in by_position(list(step.right_schema_columns), list(one.columns)).items()
        }
        return walk, {name: frozenset(renamed.get(pair, pair) for pair in pairs) for name, pairs in origins.items()}
