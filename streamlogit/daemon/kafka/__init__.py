"""Kafka access. Every private aiokafka name is in `aiokafka_compat`."""
