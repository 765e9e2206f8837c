"""The contracts between the engine and the adapters, and the state that both store."""
