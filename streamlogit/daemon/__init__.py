"""The worker process: ingests from Kafka, applies the log, publishes, and serves requests."""
