"""Bytes only: the layout of our files, checksums, atomic writes and compression."""
