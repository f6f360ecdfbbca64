"""The typed SSA graph that every other stage reads or writes. Internal."""
