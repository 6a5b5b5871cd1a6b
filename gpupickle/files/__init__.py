"""Paths, URLs, streams, compression and atomic writes."""
