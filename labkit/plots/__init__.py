"""Figures of records. They use no pyplot, so they can be drawn on any thread."""
