"""What the course's notebooks need: the checkers of their exercises, and mystery runs."""
