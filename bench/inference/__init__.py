"""Measures the accuracy of `amqp-gate infer` beside genson and quicktype."""
