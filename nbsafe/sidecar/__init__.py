"""Cell source to module files, and whether a module still says what the notebook says."""
