"""How ranks talk to each other.

Start with `allreduce` and `collectives`, which hold the algorithms. They are written against `Comm` (in
`comm`) and its point-to-point half, `Channel`. Beneath those lies the rank's `context`, which a runtime
builds from an `endpoint`, a `clock`, `lanes` and a `timeline`.
"""
