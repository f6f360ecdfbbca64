"""From an optimized graph to object code. Internal: nothing here is a stable interface."""
