"""The one walk over live objects, which runs none of the user's code."""
