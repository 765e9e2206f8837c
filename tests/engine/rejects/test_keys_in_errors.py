"""The error about a bad row gives its key, unless the pipeline hides that."""

import pytest

from tests.support.targets import SOURCE, targets

TO_NUMBER = {"type": "cast", "options": {"field": "n", "type": "integer"}}
RENAME = {"type": "renameKey", "options": {"from": "email", "to": "login"}}


def hashing(field):
    return [{"field": field, "type": "hash", "options": {"key": "a key for the tests"}}]


@pytest.fixture(autouse=True)
def table(change):
    change("""CREATE TABLE t (shop int, email text, n text, PRIMARY KEY (shop, email));
        INSERT INTO t VALUES (1, 'ann@x', '1'), (2, 'bob@x', 'two'), (3, 'cy@x', 'three')""")


@pytest.mark.parametrize(
    ("steps", "handling", "shown"),
    [
        ({"transform": [TO_NUMBER]}, {}, "key shop=2, email=bob@x."),
        ({"transform": [RENAME, TO_NUMBER]}, {"on_error": "skip_row", "max_errors": 1}, "key shop=2, login=bob@x."),
        ({"validation": {"schema": {"shop": {"max": 2}}}, "masking": hashing("n")}, {}, "key shop=3, email=cy@x."),
        ({"transform": [TO_NUMBER], "masking": hashing("email")}, {}, None),
        ({"transform": [TO_NUMBER, RENAME], "masking": hashing("login")}, {}, None),
    ],
)
def test_a_row_that_a_step_fails_on(workspace, steps, handling, shown):
    workspace.pipeline(SOURCE | steps, error_handling=handling)
    message = workspace.fail()
    assert shown in message if shown else 'column "n"' in message and "@x" not in message
    assert "two" not in message


@targets("duckdb", "postgresql")
def test_a_row_that_the_target_cannot_hold(workspace, place, request):
    run = workspace.duck if place["adapter_id"] == "duckdb" else request.getfixturevalue("target").sql
    run("CREATE TABLE t (shop int, email text, n int)")
    workspace.pipeline(SOURCE, {**place, "mode": "append"})
    assert "key shop=2, email=bob@x." in workspace.fail()


def test_a_reject_keeps_its_id_and_reason(workspace):
    workspace.pipeline(SOURCE | {"transform": [TO_NUMBER]}, error_handling={"on_error": "quarantine"})
    workspace.sync()
    rejects = workspace.cli("rejects", "list", "--json").json["rejects"]
    assert [one["id"] for one in rejects] == ["08e81e6dc8e4e58d", "726a2b639a349155"]
    warning = workspace.cli("rejects", "replay").stderr
    assert "2 still in quarantine" in warning and "key" not in warning and "on_error" not in warning
