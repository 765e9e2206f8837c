"""The code location that `openetl ui` serves."""

import os

import dagster as dg

from openetl_dagster.orchestration.definitions import build_definitions

# `openetl ui` starts Dagster in another folder than the user's.
os.chdir(os.environ.get("OPENETL_WORKING_DIRECTORY", "."))

defs = dg.Definitions.merge(
    build_definitions(os.environ["OPENETL_CONFIG"], vault=os.environ.get("OPENETL_VAULT")),
    dg.Definitions(executor=dg.in_process_executor),
)
