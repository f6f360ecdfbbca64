"""Replaces each `linalg` by the steps that compute it, and a failure by a check on their results.

    %x = linalg(%a, %b, name='solve')   =>   %lu, %swaps = routine(%a, routine=factor_lu)
                                             check(no 0 on the diagonal of %lu, error='LinAlgError')
                                             %c = routine(%b, %swaps, routine=swap_rows)
                                             %y = routine(%lu, %c, routine=substitute_is_lower_is_unit)
                                             %x = routine(%lu, %y, routine=substitute)

A determinant or a derivative then shares `%lu`, and a loop that solves with one matrix factors it once. The steps are
calls of routines (`steps.py`), or for tiny matrices arithmetic on each element, which fuses (`written_out.py`).
"""

from fusetrace.codegen.legalize.linalg.recipes import expand_linalg

__all__ = ["expand_linalg"]
