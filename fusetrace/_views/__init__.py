"""The views of a program that `Lowered` offers: a summary, a Graphviz graph and an HTML page."""
