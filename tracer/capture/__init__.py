"""Finds the arrays that a call reads, and guards everything else that it reads.

| Part | Job |
|---|---|
| `call_trace.py` | is the outermost trace, which owns the walk |
| `walk.py`, `callables.py` | say what leads to what |
| `captures.py` | makes `inputs` of an object's arrays, `guards` of the rest, and `stand_ins` for the function |
| `reads.py` | walks on from each global, import, cache and large container that the running function reads |
| `namespaces.py` | stands in for a module's globals, and so sees those reads |
| `opaque.py`, `library_calls.py` | the same for libraries' objects, where `snapshots.py` tells of what has no guard |
| `generators.py`, `unseen_draws.py` | make parameters of random generators, and notice the draws that are not traced |
| `unread.py` | takes back the guards on attributes that were not read |
| `rebinding.py` | finds what the function has assigned |
| `originals.py` | turns stand-ins back into the caller's objects, for what outlives the trace |
| `lessons.py`, `numbers.py` | carry what one trace has found out to the next, such as which numbers keep changing |
| `reach.py` | is the same walk with no guards and no copies, for transforms and control flow |
"""
