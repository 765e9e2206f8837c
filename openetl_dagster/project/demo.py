"""A sample project: a generated shop in a DuckDB file, and the pipelines that sync it."""

from contextlib import closing
from importlib.resources import files
from pathlib import Path

from openetl_dagster.config.problems import ConfigError
from openetl_dagster.core import embedded

TEMPLATES = files("openetl_dagster.project") / "templates"


def demo_project(directory: Path) -> Path:
    """Make the project unless it is there, and give its configuration's path."""
    config, shop = directory / "openetl.yaml", directory / "shop.duckdb"
    text = (TEMPLATES / "demo.yaml").read_text("utf-8")
    if config.exists() and not config.read_text("utf-8").startswith(text.partition("\n")[0]):
        raise ConfigError(f"{config} is not the demo's. Give the demo a folder of its own.")
    directory.mkdir(parents=True, exist_ok=True)
    if not shop.exists():
        draft = directory / ".shop-draft.duckdb"
        draft.unlink(missing_ok=True)
        with closing(embedded.connect(draft)) as database:
            database.execute((TEMPLATES / "shop.sql").read_text("utf-8"))
        draft.replace(shop)
    if not config.exists():
        config.write_text(text, "utf-8")
    return config


def best_sellers(directory: Path) -> list[tuple[str, int, str]]:
    with closing(embedded.connect(directory / "warehouse.duckdb", read_only=True)) as warehouse:
        rows = warehouse.execute(
            "SELECT name, count(*), sum(total) AS revenue FROM orders JOIN products ON products.id = product_id "
            "GROUP BY name ORDER BY revenue DESC LIMIT 5"
        ).fetchall()
    return [(name, orders, f"{revenue:,}") for name, orders, revenue in rows]
