"""The AMQP proxy's protocol logic. No I/O."""
