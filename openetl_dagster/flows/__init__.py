"""Inputs, outputs, and the flows between them.

An output is an ordinary plan whose source runs its flow, so it has every target, and their guarantees.

- `model`: `Flow`, `parse_flow(data)` and `read_flow(path)`. `OPERATIONS` has the pydantic model of each operation that
  a model may propose, by its `operation_type`; that key is no field of theirs. Their docstrings say what they do.
- `engine`: `walk_schema(flow, {input: {column: type}}, output_types=None)` checks a flow without data and gives a
  `Table`, with `types` and `origins`. `run_on(flow, {input: frame}, output_types=None)` runs it. With `output_types`,
  both apply the output's check. Both know only the inputs given, so a path is refused. What does not fit raises
  ConfigError, and a bad value AdapterError. Neither text quotes a row, but the columns that `unfold` makes are named
  by values.
- `job`: a `Job` is one output. It has `name`, `definition` (with `description`, `file_schema` and `examples`), `types`,
  `flow_path`, and `offered`: the `Input`s, each with `description`, `columns` and `types`, that a new flow may read.
  `Project.jobs` has them by pipeline id.
- `reading`: `sample(job, name, rows, observer)` gives the first rows of an input as a frame. `preview(job, flow, rows,
  observer)` gives those of the output, from the whole inputs.

Before an output with no flow file is materialized, by `run` or from the UI, this is called:
`generation.generate_missing(job, observer)`. It saves a flow at `job.flow_path`, or raises AdapterError.
"""
