"""A run that goes on at full speed and learns nothing."""
