"""`make chaos`: sends numbered messages through two gates and three nodes under faults."""
