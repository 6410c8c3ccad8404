"""What stands in for an array that cannot be had, such as a field whose numbers form none."""

from typing import Any, NoReturn

import jax
import numpy as np

from ..dataflow.core.datapoints import Placeholder


@jax.tree_util.register_static
class Unusable(Placeholder):
    """Raises `problem` when it is used as an array. A model that never reads it is not affected."""

    def __init__(self, problem: str) -> None:
        self.problem = problem

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(self.problem)

    def __getattr__(self, name: str) -> Any:
        if name == "at" or (not name.startswith("_") and hasattr(np.ndarray, name)):
            self.refuse()
        raise AttributeError(name)

    def __hash__(self) -> int:
        return hash(self.problem)

    def __eq__(self, other: object) -> bool:
        """JAX compares it with other placeholders. A comparison with numbers is a use."""
        if isinstance(other, int | float | np.generic | np.ndarray | jax.Array):
            self.refuse()
        return isinstance(other, Unusable) and other.problem == self.problem

    def __repr__(self) -> str:
        return f"<{self.problem}>"

    __jax_array__ = property(refuse)  # JAX looks for it in whatever it is given as an array
    __array__ = __getitem__ = __len__ = __iter__ = refuse
    __neg__ = __abs__ = __invert__ = __lt__ = __le__ = __gt__ = __ge__ = refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = refuse
    __matmul__ = __and__ = __or__ = __rmatmul__ = __rand__ = __ror__ = refuse
