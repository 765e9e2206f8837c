"""A sample project: a generated shop in a DuckDB file, and the pipelines that sync it."""

from contextlib import closing
from datetime import date, timedelta
from importlib.resources import files
from pathlib import Path

from openetl_dagster.config.problems import ConfigError
from openetl_dagster.runtime.locks import lock_files
from openetl_dagster.runtime.observer import Observer
from openetl_dagster.sql.duckdb import embedded

TEMPLATES = files("openetl_dagster.project") / "templates"


def demo_project(directory: Path) -> Path:
    """Creates the project unless it exists. Gives the path of its configuration."""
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
        config.write_text(text.replace("START", str(date.today() - timedelta(days=30))), "utf-8")
    return config


def best_sellers(directory: Path) -> list[tuple[str, int, str]]:
    path = (directory / "warehouse.duckdb").resolve()
    with lock_files([path], Observer()), closing(embedded.connect(path, read_only=True)) as warehouse:
        rows = warehouse.execute(
            "SELECT name, count(*), sum(total) AS revenue FROM orders JOIN products ON products.id = product_id "
            "GROUP BY name ORDER BY revenue DESC LIMIT 5"
        ).fetchall()
    return [(name, orders, f"{revenue:,}") for name, orders, revenue in rows]


def place_orders(directory: Path, count: int) -> None:
    shop = (directory / "shop.duckdb").resolve()
    with lock_files([shop], Observer()), closing(embedded.connect(shop)) as database:
        database.execute(
            "INSERT INTO orders SELECT n, 1 + n % 500, products.id, 1 + n % 4, (1 + n % 4) * price, 'paid', "
            "now(), now() FROM (SELECT range + (SELECT max(id) + 1 FROM orders) AS n FROM range(?)) "
            "JOIN products ON products.id = 1 + n % 40",
            [count],
        )
