"""Reaches every node of a running Ray cluster, for `doctor` and `collect`."""
