"""Lets Triton 3.6's interpreter run beside NumPy 2.4 and later. A toy run and the tests both need it."""

import triton
from triton.runtime import interpreter


def mend_loop_bounds() -> None:
    """That version turns a loop's bound into an integer with int() of a vector, which NumPy now refuses.

    It defines the conversion anew at each launch, in a function that has no public name.
    """
    if not triton.__version__.startswith("3.6."):
        return
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor, scope) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_and_index
