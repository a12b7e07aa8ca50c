"""What runs inside a child of `multiprocessing`."""
