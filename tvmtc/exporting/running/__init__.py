"""Load a library, and call it."""
