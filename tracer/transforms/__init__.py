"""The transforms, as they run inside a trace: each traces a function apart, and emits a changed graph."""
