"""The classes and functions that a file stores by value."""
