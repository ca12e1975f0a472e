"""The settings, and the environment variables that carry them."""
