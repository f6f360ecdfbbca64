"""Loading and calling compiled code. Internal: nothing here is a stable interface."""
