"""What a record says, as numbers and words.

To see how a verdict is reached, read `verdict`. It takes the run's `steady` state, asks `stragglers`,
`contention` and `causes` each for a `Finding`, and reports the chief one. `evidence` has the tables that
they go by, and `doubts` says when those are too thin. `health` has the warnings about learning, and `summary`
a run's headline figures.
"""
