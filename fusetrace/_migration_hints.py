"""Names that people bring from JAX and PyTorch, and what to write in their place."""

import sys

from fusetrace.tracer.refusals.advice import missing_attribute

_NO_KEYS = "There are no keys: make `rng = ft.random.default_rng(seed)`, and each `rng.normal(size=shape)` draws anew."
_STEP = "Take gradients with nn.value_and_grad(model, loss), and apply them with optimizer.update(model, grads)."

MODULE_HINTS = {
    "forward": "Call the module itself: model(x).",
    "state_dict named_parameters": "Use parameters(), or save_weights(path).",
    "load_state_dict": "Use update(tree), or load_weights(path).",
    "to cuda cpu float double half": "Parameters are NumPy arrays, and astype(dtype) converts them.",
    "zero_grad": _STEP,
}
OPTIMIZER_HINTS = {
    "zero_grad": _STEP,
    "param_groups": "Assign to `lr`, or make groups with model.optimizer_groups.",
    "state_dict load_state_dict": "Pass the optimizer to model.save_checkpoint or model.load_checkpoint.",
}
_PACKAGE_HINTS = {
    "fusetrace": {
        "numpy np array tensor Tensor zeros ones": "Use NumPy itself, inside traced functions too: import numpy as np.",
        "lax": "Write plain loops and branches, or use ft.cond, ft.scan, ft.while_loop and ft.stop_gradient.",
        "tree_util tree_map tree_leaves": "Use ft.tree.map, ft.tree.leaves and ft.tree.register.",
        "debug pure_callback": "Use ft.callback, as in ft.callback(print, out=None)(x), or ft.debug_nans.",
        "disable_compile": "Use `with ft.disable_jit():`.",
        "prange": "Use range: independent steps run on threads by themselves.",
        "custom_jvp": "Use ft.custom_function, and its `jvp` decorator.",
        "make_jaxpr": "Use ft.lower(fun, *args).",
        "compile njit": "Use ft.jit.",
        "remat": "Use ft.checkpoint.",
        "no_grad": "Nothing is recorded outside ft.grad, so leave this out. Inside it, use ft.stop_gradient.",
        "nn optim": "Import it first: from fusetrace import nn, optim.",
    },
    "fusetrace.random": {
        "PRNGKey key split fold_in": _NO_KEYS,
        "rand randn randint": "The names are those of NumPy's Generator: random, standard_normal and integers.",
    },
    "fusetrace.nn": {
        "Parameter": "Assign a plain NumPy array, which is then a parameter, or declare one with nn.param.",
        "CrossEntropyLoss MSELoss L1Loss NLLLoss BCELoss BCEWithLogitsLoss": "The losses are in nn.losses.",
        "functional": "Its functions are in nn itself, as nn.relu is, and the losses in nn.losses.",
    },
}


def explain_missing_names(package: str) -> None:
    """Give a package its `__getattr__`. Written out there, it would make type checkers accept any name."""

    def __getattr__(name: str) -> None:
        raise missing_attribute(f"module {package!r}", name, _PACKAGE_HINTS[package])

    vars(sys.modules[package])["__getattr__"] = __getattr__
