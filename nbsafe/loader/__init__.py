"""The patches of torch's DataLoader in the process that iterates it. `worker/` holds the other side."""
