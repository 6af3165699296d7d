"""The virtual runtime: a rank is a greenlet in a discrete-event simulation, and time is computed.

`simulator` keeps the time, `flows` shares out bandwidth, and `topology` routes messages over the `hardware`.
A rank sees its `endpoint`, `clock` and `lanes`. `simulation` puts them all together. An `execution` runs that
in a `simulation_process`, outside the caller's.
"""
