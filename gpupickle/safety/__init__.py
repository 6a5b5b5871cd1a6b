"""Loads that run none of a file's code: `safe=True`, and those that import nothing at all."""
