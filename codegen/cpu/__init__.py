"""The CPU target: its schedule for the loop IR, and the LLVM IR that comes of it."""
