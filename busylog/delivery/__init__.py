"""From the journal to each subscriber: a worker for each, which reads after its cursor."""
