"""Passes on the graph that only compiled code gains from, and that look into its loops and branches."""
