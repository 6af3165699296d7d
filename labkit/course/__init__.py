"""What the course's notebooks need: exercises and mystery runs."""
