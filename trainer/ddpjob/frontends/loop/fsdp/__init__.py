"""`init(strategy="fsdp")`: shards a model, gives it its first weights, and evaluates it on uneven data."""
