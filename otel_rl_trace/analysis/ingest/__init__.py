"""Gets the lines of trace files into a database, paired into spans and kept up to date."""
