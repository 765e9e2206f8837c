from tests.support.workspace import postgres


def test_verify_keeps_within_max_connections(workspace, source):
    source.sql("CREATE TABLE t (id int PRIMARY KEY)")
    workspace.pipeline(postgres("source", table="t"))
    workspace.sync()
    workspace.vault(source=source.credential | {"max_connections": 1})
    outcome = workspace.cli("verify")
    assert outcome.status == 1 and "max_connections: 1" in outcome.stderr
    workspace.vault(source=source.credential | {"max_connections": 2})
    assert workspace.cli("verify").status == 0
