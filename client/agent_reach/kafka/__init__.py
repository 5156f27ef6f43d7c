"""Kafka clients and the encrypted frame format of the mq channel, shared by the relay and agents."""
