"""Commands that reach every node of a running Ray cluster."""
