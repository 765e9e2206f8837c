"""Inputs, outputs, and the flows between them.

An output is an ordinary plan whose source runs its flow, so it works with every target and keeps their guarantees.

- `model` parses a flow file. `engine` turns the flow into a Polars query, or checks it without data.
- `job` is one output, with the inputs that it may read. `inputs` reads one input, and `reading` runs a flow on them.
- `adapter` and `source` give the rows to the sync engine.
- `generation` has a language model write the flow of an output that has none.
"""
