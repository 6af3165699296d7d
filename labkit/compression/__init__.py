"""Making gradients smaller on the wire, and summing them in that form."""
