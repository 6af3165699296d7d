"""All that imports PyTorch. Nothing here is loaded until a run has a PyTorch model."""
