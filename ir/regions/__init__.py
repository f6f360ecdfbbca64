"""The primitives with nested graphs: loops, branches and custom functions."""
