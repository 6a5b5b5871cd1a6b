"""Train on any GPU, open anywhere."""
