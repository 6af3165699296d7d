"""How ranks talk. `Endpoint` is what a runtime supplies; `Comm` and the collectives are built on it."""
