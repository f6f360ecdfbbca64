"""The layers."""

__all__: list[str] = []
