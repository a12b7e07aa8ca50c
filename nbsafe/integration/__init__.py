"""Every patch of torch and multiprocessing, in the kernel and in its children, and the calls that act on loaders."""
