"""Other ecosystems' connectors, run as subprocesses: Airbyte sources and Singer taps."""
