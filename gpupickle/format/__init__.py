"""The bytes of our own file: its parts, its checksums, and its reader and writer."""
