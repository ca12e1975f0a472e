"""Moves traces in and out: `ship`, `export`, `import` and `collect`."""
