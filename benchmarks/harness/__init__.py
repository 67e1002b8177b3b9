"""Local Apache Kafka, workers and a schema registry, for benchmarks, tests and `make kafka`."""
