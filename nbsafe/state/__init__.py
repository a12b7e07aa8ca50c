"""How this interpreter differs from a fresh one: see it, apply it, undo it."""
