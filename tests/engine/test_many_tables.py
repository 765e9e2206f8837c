"""Many tables in one run: side by side, from one snapshot, in few round trips, and each with its own result."""

import _thread
import sys
import threading
import time
from contextlib import ExitStack, closing

import dagster as dg
import pytest

from openetl_dagster import build_definitions
from openetl_dagster.engine.sync import scheduler
from openetl_dagster.runtime.store import open_store
from openetl_dagster.sql.state import SqlStateStore
from openetl_dagster.types.errors import AdapterError, ErrorCode
from tests.support.mysql import mysql
from tests.support.proxy import proxy_to
from tests.support.roles import as_new_role
from tests.support.workspace import duck, postgres

CDC = {"tracking_column": "seen"}
# With more rows than this, a table is loaded by itself.
LARGE = 12_000


def make(source, names, rows=20):
    source.sql(
        "; ".join(
            f"CREATE TABLE {name} (id int PRIMARY KEY, note text, seen timestamptz); INSERT INTO {name} "
            f"SELECT n, '{name}' || n, '2025-01-01'::timestamptz + n * interval '1 s' "
            f"FROM generate_series(1, {rows}) n; ANALYZE {name}"
            for name in names
        )
    )
    return list(names)


def contents(database, names):
    rows = " UNION ALL ".join(f"SELECT '{name}', id, note, seen FROM {name}" for name in names)
    return database.sql(f"{rows} ORDER BY 1, 2")


def pipeline(workspace, names, **keys):
    workspace.pipeline(postgres("source", tables=names), keys.pop("target", postgres("target")), **keys)


def counts(outcome, name):
    return {asset["key"].removeprefix("p/"): asset[name] for asset in outcome.json["assets"]}


@pytest.fixture
def after_survey(monkeypatch):
    """Takes a function to call once, when the run has its snapshot and has loaded nothing yet."""
    survey, calls = scheduler.survey, []

    def surveying(*arguments):
        found = survey(*arguments)
        while calls:
            calls.pop()()
        return found

    monkeypatch.setattr(scheduler, "survey", surveying)
    return calls.append


def test_small_tables_take_eight_round_trips_each_and_two_when_idle(workspace, source, target):
    names = make(source, [f"t{n:02}" for n in range(40)])
    pipeline(workspace, ["*"], cdc=CDC)
    with proxy_to(source.server.port) as proxy:
        entries = {"source": source.credential, "target": target.credential}
        for entry in entries.values():
            entry["credentials"]["port"] = proxy.port
        workspace.vault(**entries)

        def round_trips(loaded):
            before, outcome = proxy.round_trips, workspace.run()
            assert counts(outcome, "loaded_count") == {name: loaded.get(name, 0) for name in names}
            assert set(counts(outcome, "row_count").values()) == {20}
            assert all(checks == {"unique_key": True} for checks in counts(outcome, "checks").values())
            assert contents(target, names) == contents(source, names)
            return (proxy.round_trips - before) / len(names)

        assert round_trips(dict.fromkeys(names, 20)) <= 8
        assert round_trips({}) <= 2
        source.sql("; ".join(f"UPDATE {name} SET note = 'new', seen = now() WHERE id = 3" for name in names))
        assert round_trips(dict.fromkeys(names, 1)) <= 8


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE t SET note = 'late' WHERE id = 20",
        "UPDATE t SET note = NULL WHERE id = 20",
        "INSERT INTO t SELECT 21, 'late', max(seen) FROM t",
        "INSERT INTO t VALUES (21, 'no time', NULL)",
        "UPDATE t SET note = 'hidden' WHERE id = 20",
    ],
)
def test_an_idle_table_is_not_read_until_a_row_changes_even_below_the_watermark(workspace, source, target, change):
    make(source, "t")
    either = [{"field": "note", "operator": "!=", "value": "hidden"}, {"field": "note", "operator": "IS NULL"}]
    shown = {"op": "OR", "filters": either}
    workspace.pipeline({**postgres("source", table="t"), "filters": [shown]}, postgres("target"), cdc=CDC)
    workspace.sync()
    assert workspace.sync().metrics.extracted_count == 0
    source.sql(change)
    workspace.sync()
    assert contents(target, "t") == [row for row in contents(source, "t") if row[2] != "hidden"]


def test_an_idle_table_still_refuses_another_write_mode(workspace, source, target):
    make(source, "t")
    workspace.pipeline(postgres("source", table="t"), postgres("target"), cdc=CDC)
    workspace.sync()
    workspace.pipeline(postgres("source", table="t"), {**postgres("target"), "mode": "history"}, cdc=CDC)
    assert "was not written with mode: history" in workspace.fail()


@pytest.mark.parametrize("place", ["postgresql", "duckdb"])
def test_all_tables_show_the_source_at_one_moment(workspace, source, target, after_survey, place):
    names = make(source, "ab", LARGE) + make(source, "cd")
    pipeline(workspace, names, cdc=CDC, target=duck() if place == "duckdb" else postgres("target"))
    notes = " UNION ALL ".join(f"SELECT note FROM {name} WHERE id = 1" for name in names) + " ORDER BY 1"
    read = workspace.duck if place == "duckdb" else target.sql
    after_survey(lambda: source.sql("; ".join(f"UPDATE {n} SET note = 'x', seen = now() WHERE id = 1" for n in names)))
    workspace.run()
    assert read(notes) == [(f"{name}1",) for name in names]
    workspace.run()
    assert read(notes) == [("x",)] * 4


@pytest.mark.parametrize(
    "change",
    [
        "TRUNCATE b; INSERT INTO b VALUES (7, 'only', now())",
        "ALTER TABLE b ALTER id TYPE bigint",
        "ALTER TABLE b DROP note; ALTER TABLE b ADD note text DEFAULT 'other'; UPDATE b SET id = -id",
    ],
)
def test_a_table_that_waits_for_its_turn_can_be_altered(workspace, source, target, after_survey, change):
    pipeline(workspace, names := make(source, "abc"))
    after_survey(lambda: source.sql(f"SET lock_timeout = '5s'; {change}"))
    workspace.run()
    assert contents(target, names) == contents(source, names)


def test_an_older_snapshot_never_overwrites_what_another_run_has_loaded(workspace, source, target, after_survey):
    pipeline(workspace, names := make(source, "ab"))
    workspace.run()

    def another_run():
        source.sql("UPDATE a SET note = 'newer'")
        assert workspace.process("run").status == 0

    after_survey(another_run)
    workspace.run()
    assert contents(target, names) == contents(source, names)


def test_a_table_that_fails_leaves_the_others_loaded_and_no_stage(workspace, source, target):
    names = make(source, "abcd")
    source.sql("ALTER TABLE c DROP CONSTRAINT c_pkey; INSERT INTO c SELECT * FROM c")
    target.sql("CREATE TABLE c (id int PRIMARY KEY, note text, seen timestamptz)")
    pipeline(workspace, [*names, "missing"], target={**postgres("target"), "mode": "replace"})
    outcome = workspace.cli("run", "--json")
    assert counts(outcome, "ok") == {"a": True, "b": True, "c": False, "d": True, "missing": False}
    assert contents(target, names) == contents(source, "abd")
    assert target.sql("SELECT relname FROM pg_class WHERE relname LIKE '%openetl_stage%'") == []


def test_a_group_that_is_cut_off_after_its_commit_appends_nothing_again(workspace, source, target, monkeypatch):
    names, appending = make(source, "ab"), {**postgres("target"), "mode": "append"}
    pipeline(workspace, [*names, "missing"], target=appending)
    workspace.fail()
    pipeline(workspace, names, target=appending)
    save_states, cuts = SqlStateStore.save_states, [False, True]

    def cut_off_at_the_second_table(*arguments):
        if cuts and cuts.pop(0):
            raise AdapterError("The connection was lost.", ErrorCode.CONNECTION_FAILED, retryable=True)
        save_states(*arguments)

    monkeypatch.setattr(SqlStateStore, "save_states", cut_off_at_the_second_table)
    workspace.run()
    assert not cuts
    assert contents(target, names) == contents(source, names)


def test_a_table_in_a_group_is_refused_if_mysql_hides_its_columns(workspace, mysql_database):
    user, entry = mysql_database.name, mysql_database.credential
    accounts = f"{user}@'%', {user}@localhost"
    mysql_database.sql(
        f"CREATE TABLE a (id int, note text); CREATE TABLE b LIKE a; CREATE USER {accounts}; "
        f"GRANT SELECT (id) ON a TO {accounts}; GRANT SELECT (id) ON b TO {accounts}"
    )
    entry["credentials"] |= {"username": user, "password": ""}
    workspace.vault(mysql=entry)
    workspace.pipeline(mysql(tables=["a", "b"]), duck(), overrides={"a": {"source": {"fields": ["id"]}}})
    assert 'only some columns of "b"' in workspace.fail()


@pytest.mark.parametrize("rows", [20, LARGE])
def test_the_targets_foreign_keys_get_their_order(workspace, source, target, rows):
    names = make(source, "abc", rows) + make(source, "d")
    columns = "id int PRIMARY KEY {}, note text, seen timestamptz"
    for name, parent in (("c", ""), ("b", "REFERENCES c"), ("a", "REFERENCES b")):
        target.sql(f"CREATE TABLE {name} ({columns.format(parent)})")
    pipeline(workspace, names, cdc=CDC)
    workspace.run()
    assert contents(target, names) == contents(source, names)


def test_a_table_that_waits_does_not_hold_up_the_others(workspace, source, target):
    pipeline(workspace, names := make(source, "ab", LARGE))
    workspace.run()
    source.sql("UPDATE a SET note = 'new'; UPDATE b SET note = 'new'")
    arrived = []

    def release_once_b_has_arrived(holder):
        deadline = time.monotonic() + 60
        while not arrived and time.monotonic() < deadline:
            arrived.extend(target.sql("SELECT 1 FROM b WHERE note = 'new' LIMIT 1"))
            time.sleep(0.05)
        holder.close()

    holder = target.connect(autocommit=False)
    holder.execute("LOCK a IN EXCLUSIVE MODE")
    threading.Thread(target=release_once_b_has_arrived, args=[holder]).start()
    workspace.run()
    assert arrived
    assert contents(target, names) == contents(source, names)


def test_an_interrupt_stops_every_table(workspace, source, target):
    pipeline(workspace, names := make(source, "ab", LARGE))
    workspace.run()
    before = contents(target, names)
    source.sql("UPDATE a SET note = 'new'; UPDATE b SET note = 'new'")
    ours = "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'openetl'"

    def interrupt_when_both_wait():
        while target.sql(f"SELECT count(*) {ours} AND wait_event_type = 'Lock'") != [(2,)]:
            time.sleep(0.05)
        _thread.interrupt_main()

    with target.connect(autocommit=False) as holder:
        holder.execute("LOCK a, b IN EXCLUSIVE MODE")
        threading.Thread(target=interrupt_when_both_wait, daemon=True).start()
        assert workspace.cli("run").status == 130
        assert target.sql(f"SELECT query {ours} AND wait_event_type = 'Lock'") == []
    assert contents(target, names) == before


@pytest.mark.parametrize("is_declared", [True, False])
def test_a_servers_connection_limit_only_slows_the_run(workspace, source, target, is_declared):
    names = make(source, "abcd", LARGE)
    entry = as_new_role(source, "GRANT SELECT ON a, b, c, d TO {role}; ALTER ROLE {role} CONNECTION LIMIT 3")
    workspace.vault(source=entry | ({"max_connections": 3} if is_declared else {}), target=target)
    pipeline(workspace, names, error_handling={"max_retries": 0 if is_declared else 2, "retry_interval": "0.1s"})
    workspace.run()
    assert contents(target, names) == contents(source, names)


def test_a_run_does_not_wait_for_the_connection_of_its_own_snapshot(workspace, source, target, monkeypatch):
    names, waits = make(source, "abcd", LARGE), []
    monkeypatch.setattr("openetl_dagster.runtime.locks.LONGEST_WAIT_SECONDS", 0)
    monkeypatch.setattr("openetl_dagster.runtime.events.Events.waiting", lambda _, what: waits.append(what))
    workspace.vault(source=source.credential | {"max_connections": 3}, target=target)
    sources = {"p": postgres("source", tables=["a", "b"]), "q": postgres("source", tables=["c", "d"])}
    workspace.pipelines(*({"id": id_, "source": one, "target": postgres("target")} for id_, one in sources.items()))
    assert build_definitions(workspace.config).resolve_implicit_global_asset_job_def().execute_in_process().success
    assert waits == []
    assert contents(target, names) == contents(source, names)


def test_a_run_that_waits_for_connections_holds_none(workspace, source, target, monkeypatch):
    names, given_back = make(source, "ab", LARGE), []
    workspace.vault(source=source, target=target.credential | {"max_connections": 6})
    pipeline(workspace, names, overrides={"b": {"streaming": {"readers": 2}}})
    with closing(open_store(workspace.folder)) as store, ExitStack() as other_run:
        assert all(store.try_lock(f"connections/target/{n}", other_run) for n in range(2, 6))

        def take_the_rest_and_end(*_):
            given_back.append(all(store.try_lock(f"connections/target/{n}", other_run) for n in range(2)))
            other_run.close()

        monkeypatch.setattr("openetl_dagster.runtime.events.Events.waiting", take_the_rest_and_end)
        workspace.run()
    assert given_back == [True]
    assert contents(target, names) == contents(source, names)


def test_a_function_can_end_the_process_from_any_thread(workspace, source, target):
    config = {"id": "p", "source": postgres("source", tables=make(source, "ab")), "target": postgres("target")}
    config |= {"hooks": {"onload": lambda _: sys.exit(3)}, "streaming": {"parallel_tables": 2}}
    with pytest.raises(SystemExit, match="3"):
        build_definitions(config, directory=workspace.folder).resolve_job_def("p_sync").execute_in_process()


def test_users_functions_see_one_table_after_another(workspace, source, target):
    names, seen = make(source, "cab"), []
    hooks = {"onload": lambda rows: seen.append(rows[0]["note"])}
    config = {"id": "p", "source": postgres("source", tables=names), "target": postgres("target"), "hooks": hooks}
    job = build_definitions(config, directory=workspace.folder).resolve_job_def("p_sync")
    assert job.execute_in_process().success
    assert seen == ["c1", "a1", "b1"]


def test_only_the_selected_assets_are_loaded(workspace, source, target):
    pipeline(workspace, make(source, "abc"))
    job = build_definitions(workspace.config).resolve_job_def("p_sync")
    assert job.execute_in_process(asset_selection=[dg.AssetKey(["p", name]) for name in "ac"]).success
    assert contents(target, "ac") == contents(source, "ac")
    assert target.sql("SELECT to_regclass('b')") == [(None,)]
