"""The patches of `multiprocessing`, for processes that are no loader's workers. `child/` holds the other side."""
