"""All that imports PyTorch. Nothing here is loaded until a run has a PyTorch model.

In the caller, `preparation` tries the user's `work` on a first batch, and ends with a `blueprint`.
On each worker that builds a `model`. PyTorch does the arithmetic throughout, the optimizer's too.
"""
