"""The algebraic identities that `ir.passes.simplify` applies, each a named rule.

A rule gets a builder and an operation's operands and parameters, and returns a cheaper operand or None:

    @exact(elementwise.negative, elementwise.invert)
    def undone(b, primitive, x):
        inner = b.made_by(x, primitive)
        return inner.operands[0] if inner else None

| A rule that is | Promises |
|---|---|
| `exact` | the same bits for all values, NaN, -0.0 and the extremes of integers included |
| `reordering` | the same sum of products in another order, as `contract` itself may choose one |
"""

from fusetrace.ir.rewrites import arithmetic, logic, products, views

__all__ = ["arithmetic", "logic", "products", "views"]
