"""XTuner's recorder and store, as a thin layer over `tracing`."""
