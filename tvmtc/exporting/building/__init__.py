"""From a model and its run to a library on disk."""
