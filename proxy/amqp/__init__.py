"""AMQP 0-9-1 frames and properties, as bytes. No I/O."""
