"""`openetl schema`."""


def schema() -> None:
    """Print a JSON Schema of the configuration, with the adapters that are installed, for your editor."""
    from openetl_dagster.cli.output import print_json
    from openetl_dagster.project.json_schema import config_schema

    print_json(config_schema())
