"""The Kafka transport, which implements the mq channel."""
