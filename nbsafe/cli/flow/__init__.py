"""Finds what a notebook's loaders would hand to their workers, from its text alone.

There is one table of what each name may hold (`table`). A pass from top to bottom fills it (`names`), with what is
known of other people's code (`library`, `handles`). When a loader is used, a search starts at its arguments
(`loaders`). What the text does not tell is `Unknown`, and leads to no finding: a false alarm costs more than a miss,
which the checks in the kernel will catch.
"""
