"""What the table of memory adds up to. A row gives the bytes of one kind, from its time until the next."""

import math

import pandas as pd


def held_by_kind(rows: pd.DataFrame) -> pd.DataFrame:
    """From one worker's rows: a column for each kind, with all that it held at each time."""
    by_row = rows.pivot(columns="kind", values="bytes").ffill().fillna(0)
    return by_row.set_index(rows["time"])


def peak_by_worker(memory: pd.DataFrame) -> pd.Series:
    before = memory.groupby(["rank", "kind"], observed=True)["bytes"].shift(fill_value=0)
    totals = (memory["bytes"] - before).groupby(memory["rank"]).cumsum()
    return totals.groupby(memory["rank"]).max()


def peak(memory: pd.DataFrame) -> float:
    return float(peak_by_worker(memory).max()) if len(memory) else math.nan
