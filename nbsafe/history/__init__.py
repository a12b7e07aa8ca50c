"""What each statement of the notebook did: which names it read, bound and changed, and its effects."""
