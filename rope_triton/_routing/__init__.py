"""Which way a call takes: straight to its plan, through an op, or shard by shard."""
