"""From an object to a file."""
