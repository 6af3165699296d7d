"""What happened in a run: its tables, and the files that hold them."""
