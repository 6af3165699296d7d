"""Datasets: finding and reading them, and dealing them out to workers."""
