"""amqp-gate validates RabbitMQ messages against the schema registered for their type."""

__version__ = "0.1.0"
