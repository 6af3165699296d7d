"""A GPT, written once for one worker and for many.

`blueprint` lists its blocks: an `embedding`, each `layer`, and the `head` with the loss. They are made of the
operations in `arithmetic`, or for a `Profile` of their twins in `sizes`. Activations have a row for each
token of the batch, so that the tokens can be cut anywhere.
"""
