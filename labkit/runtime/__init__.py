"""The two runtimes. Each runs one function a rank, and knows nothing of stores or training."""
