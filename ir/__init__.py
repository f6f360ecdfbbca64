"""The typed SSA graph that every other stage reads or writes. Internal.

As the only stage that all others may import, it also has what they share that is not about graphs: `errors`, `forking`
and `phases`.
"""
