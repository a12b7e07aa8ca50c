"""What the text of the user's code says: its statements, its imports, and what it could run."""
