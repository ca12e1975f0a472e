"""What a trace file holds: its lines, their attribute names and values, and the files' own names."""
