"""Training loops."""

__all__: list[str] = []
