"""Addresses number all the ranks of a run: first its workers, then its servers."""


def role_and_rank(address: int, workers: int) -> tuple[str, int]:
    """
    >>> role_and_rank(1, workers=4), role_and_rank(4, workers=4)
    (('worker', 1), ('server', 0))
    """
    if address < workers:
        return "worker", address
    return "server", address - workers


def name_of(address: int, workers: int) -> str:
    """How errors speak of a rank."""
    return f"rank {address}" if address < workers else f"server {address - workers}"
