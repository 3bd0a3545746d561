"""The edge: a validating AMQP proxy that clients connect to instead of the broker."""
