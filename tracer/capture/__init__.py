"""Finds the arrays that a call reads, and guards everything else that it reads.

| Part | Job |
|---|---|
| `walk.py`, `callables.py` | say what leads to what |
| `captures.py` | makes `inputs` of an object's arrays, `guards` of the rest, and `stand_ins` for the function |
| `reads.py` | walks on from each global, import, cache and large container that the running function reads |
| `opaque.py`, `library_calls.py` | the same for libraries' objects, where `snapshots.py` tells of what has no guard |
| `unread.py` | takes back the guards on attributes that were not read |
| `rebinding.py` | finds what the function has assigned |
"""
