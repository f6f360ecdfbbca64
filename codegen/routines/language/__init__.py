"""What numerical routines are written with: Python that reads like the algorithm, and that emits LLVM IR as it runs.

    @subroutine
    def scale_rows(a: Matrix, weights: Vector) -> None:
        for i in span(0, a.rows):                 # a loop of the native code; Python runs its body once
            with when(~(weights[i] - 1).is_zero()):
                for j, lanes in chunks(a[i]):     # the body is written once for each width of vector
                    a[i].store(j, a[i].load(j, lanes) * weights[i])

One text serves real and complex numbers. A plain Python value, such as a bool, is known while compiling.
"""
