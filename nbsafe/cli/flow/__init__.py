"""Follows values through a notebook's syntax trees, top to bottom, to learn what each loader holds.

None of the notebook's code runs. Whatever cannot be told from the text is `UNKNOWN`, and an unknown value
never leads to a finding, since a false alarm costs more than a miss that the kernel will catch.
"""
