"""Routes and retries: consume a queue, then forward, delay or dead-letter each message."""
