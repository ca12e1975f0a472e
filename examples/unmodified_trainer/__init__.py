"""A toy trainer that knows nothing of tracing. ../functions.toml names its functions."""
