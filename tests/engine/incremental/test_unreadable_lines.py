"""A line that cannot be read has no key, so it may be any row that seems to be gone."""

import pytest

from tests.support.workspace import duck, file


@pytest.mark.parametrize("on_error", ["skip_row", "quarantine"])
@pytest.mark.parametrize("mode", ["upsert", "history"])
def test_a_run_with_such_a_line_takes_no_row_for_deleted(workspace, mode, on_error):
    target = {**duck(table="t"), "mode": mode, "upsert": {"keys": ["id"]}}
    deletes = {"cdc": {"include_deletes": True}} if mode == "upsert" else {}
    workspace.pipeline(file("t.jsonl"), target, error_handling={"on_error": on_error}, **deletes)

    def sync(*lines):
        (workspace / "t.jsonl").write_text("\n".join(lines) + "\n")
        errors = workspace.sync().metrics.error_count
        live = "TRUE" if mode == "upsert" else "_openetl_valid_to IS NULL"
        return errors, "".join(v for (v,) in workspace.duck(f"SELECT v FROM t WHERE {live} ORDER BY id"))

    assert sync('{"id": 1, "v": "a"}', '{"id": 2, "v": "b"}', '{"id": 3, "v": "c"}') == (0, "abc")
    assert sync('{"id": 1, "v": "A"}', '{"id": 2, "v": b}', '{"id": 4, "v": "d"}') == (1, "Abcd")
    assert sync('{"id": 1, "v": "A"}', '{"id": 2, "v": "B"}', '{"id": 4, "v": "d"}') == (0, "ABd")
