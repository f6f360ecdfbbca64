"""Graphs as bytes: the format of exported functions, whose reader trusts nothing."""
