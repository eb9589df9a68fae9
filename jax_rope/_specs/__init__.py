"""The public descriptions that operations take: ropes, tables, norms and quantized caches."""
