"""Magics, the pre-run hook, `%config` and HTML. With `cli`, the only code that knows IPython."""
