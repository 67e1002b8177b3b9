"""Fault injection and recovery benchmarks, on real Apache Kafka with real processes."""
