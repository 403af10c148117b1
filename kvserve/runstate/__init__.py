"""What is running, on disk."""
