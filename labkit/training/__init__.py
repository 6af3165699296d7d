"""The one training loop, which serves every store, model and runtime. Start at `loop`."""
