"""Targets that an earlier release left wrong."""

from tests.golden.orders import hashed, warehouse


def test_a_spelling_that_was_stored_unmasked_stops_the_run_until_a_full_refresh(workspace, serve, restore, stored):
    restore("two-spellings", serve(None))
    if stored(warehouse(), "E-Mail") == [("ada@example.com",)]:
        assert '"E-Mail" unmasked' in workspace.fail()
        workspace.run("--full-refresh")
    workspace.run()
    assert stored(warehouse(), "email E-Mail") == [(hashed("ada"), hashed("ada"))]
