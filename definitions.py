"""The code location of this checkout: the project in OPENETL_CONFIG, or else the demo."""

import os
from pathlib import Path

from openetl_dagster import build_definitions
from openetl_dagster.project.demo import demo_project

defs = build_definitions(os.environ.get("OPENETL_CONFIG") or demo_project(Path(__file__).parent / "openetl-demo"))
