"""Key-value stores: how workers turn their gradients into common weights.

Read `store` first. Then `client` and `server` are the parameter server, and `strategies` has the stores
that need none. `api` puts MXNet's calls on top of any of them.
"""

from labkit.kvstore.api import KVStore, create

__all__ = ["KVStore", "create"]
