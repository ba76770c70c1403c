"""A cache of keys and values, with each sequence spread over the ranks. See docs/inference.md."""
