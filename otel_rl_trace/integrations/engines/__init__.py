"""What an inference engine says of each request, over HTTP or in the job's own process."""
