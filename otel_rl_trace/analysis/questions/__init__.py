"""One function for each thing that a user can ask. Each takes a model and gives a typed result."""
