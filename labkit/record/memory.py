"""What the table of memory adds up to. A row gives the bytes of one kind, from its time until the next."""

import pandas as pd


def peak_by_worker(memory: pd.DataFrame) -> pd.Series:
    before = memory.groupby(["rank", "kind"], observed=True)["bytes"].shift(fill_value=0)
    totals = (memory["bytes"] - before).groupby(memory["rank"]).cumsum()
    return totals.groupby(memory["rank"]).max()
