"""What a record says, as numbers and words."""
