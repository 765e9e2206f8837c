"""Makes any of our sources an Airbyte source."""
