"""Makes a primitive of any operation: batching, dead code, sharding and lowering. It knows nothing of RoPE."""
