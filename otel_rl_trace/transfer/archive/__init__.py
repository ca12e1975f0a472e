"""Shards on their way to an archive: compacted into Parquet, or uploaded as they grow."""
