"""Live objects to a payload and back: code, globals, settings, handles, arrays."""
