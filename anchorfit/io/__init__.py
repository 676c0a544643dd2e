"""Files, YAML and parallelism."""
