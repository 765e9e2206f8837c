import json

import pytest

from tests.support.mongodb import credential, mongo
from tests.support.mysql import mysql
from tests.support.workspace import duck, postgres


@pytest.mark.xdist_group("mongodb")
def test_chinook_is_the_same_after_five_stores(workspace, samples, mysql_database, target, mongodb, bucket):
    script = (samples / "chinook/Chinook_MySql.sql").read_text("utf-8-sig").partition("USE `Chinook`;")[2].strip()
    mysql_database.sql(f"ALTER DATABASE {mysql_database.name} CHARACTER SET utf8mb4; {script}")
    counts = json.loads((samples / "chinook/row_counts.json").read_text())
    workspace.vault(mysql=mysql_database, target=target, mongo=credential(mongodb), s3=bucket)
    workspace.pipelines(
        {"id": "to_postgres", "source": mysql(tables=["*"]), "target": postgres("target")},
        {"id": "to_mongodb", "source": postgres("target", tables=["*"]), "target": mongo()},
        {"id": "to_s3", "source": mongo(tables=["*"]), "target": bucket("lake/{table}.parquet")},
        *({"id": table, "source": bucket(f"lake/{table}.parquet"), "target": duck()} for table in counts),
    )
    workspace.run()
    for table, count in counts.items():
        select = f"SELECT * FROM {table} ORDER BY 1, 2"
        assert workspace.duck(select) == mysql_database.sql(select) and len(workspace.duck(select)) == count
        key = [name for name, _, _, kind, *_ in workspace.duck(f"DESCRIBE {table}") if kind == "PRI"]
        assert key == (["PlaylistId", "TrackId"] if table == "PlaylistTrack" else [f"{table}Id"])
