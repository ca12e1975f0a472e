"""A small GRPO job on a private Ray cluster. Importing this package does not import Ray."""
