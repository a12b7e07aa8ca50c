"""What runs inside a warm worker process."""
