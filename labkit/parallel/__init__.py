"""The ways to cut a model among workers.

A `mesh` gives each worker a `Comm` for each axis. `tensor` parallelism shares every layer. A `pipeline` gives
each stage some of the layers, which it runs in the order of one of the `schedules`. `sharding` leaves each
replica only a part of the weights, and to `recompute` leaves it fewer activations. `building` puts one
worker's model together.
"""
