"""The virtual runtime: a rank is a greenlet in a discrete-event simulation, and time is computed.

`simulator` keeps the clock, `flows` shares out bandwidth, `topology` routes messages, `endpoint` is what
a rank sees, `simulation` puts them together, and `process` runs that outside the caller's process.
"""
