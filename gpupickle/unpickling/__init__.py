"""Run one pickle: its options, its names, the placement of its arrays, and safe mode."""
