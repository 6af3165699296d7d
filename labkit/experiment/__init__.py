"""Turns settings into a job, hands it to a runtime, and keeps the live `Run`."""
