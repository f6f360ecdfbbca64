"""Our versions of SciPy's functions and methods, in a module for each of its subpackages.

SciPy is optional and slow to import, so `routing.py` loads each module only when a trace meets its subpackage.
"""
