"""The two runtimes. Each runs one function a rank, and knows nothing of stores or training.

A `runtime` is given a `job` and returns an `execution`, which takes changes and gives `events`.
"""
