from tests.support.workspace import duck, file


def test_a_column_that_no_step_reads_keeps_its_spelling(workspace):
    positive = {"type": "filter", "options": {"field": "amount", "operator": ">", "value": 9}}
    workspace.pipeline({**file("t.csv"), "transform": [positive]}, {**duck(table="t"), "mode": "append"})
    for rows in ("A7,10\n", "1.10,10\n1.1,11\nNA,12\n2,8\n"):
        (workspace / "t.csv").write_text(f"code,amount\n{rows}")
        workspace.sync()
    assert workspace.duck("FROM t") == [("A7", 10), ("1.10", 10), ("1.1", 11), ("NA", 12)]
