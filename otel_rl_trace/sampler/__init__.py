"""The process, one for each node of a job, that samples its engines and GPUs into the trace."""
