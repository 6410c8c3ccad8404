"""Having each kernel's gradient come out of its matrix product the right way round.

JAX computes it as a product and then a transpose. The compiler folds the two into one, unless it
has first put the reduction over devices between them. The optimizer then reads the gradient across
its rows, which makes an MLP's step on CPU devices a fifth slower.
"""

from typing import Any

from ..model.rewriting import Rewrite


class FoldTransposes(Rewrite):
    """Rewrites `(a @ b).T` as the product with its operands swapped, which has the same sums."""

    def __init__(self) -> None:
        self._products: dict[int, Any] = {}  # by their results. Each is seen before its transpose

    def is_chosen(self, equation: Any) -> bool:
        name, params = equation.primitive.name, equation.params
        if name == "dot_general":
            self._products[id(equation.outvars[0])] = equation
        if name != "transpose" or not (product := self._products.get(id(equation.invars[0]))):
            return False
        summed, batched = product.params["dimension_numbers"]
        axes = list(range(equation.invars[0].aval.ndim))
        from_left = product.invars[0].aval.ndim - len(summed[0])
        is_swap = list(params["permutation"]) == axes[from_left:] + axes[:from_left]
        has_algorithm = not isinstance(product.params["precision"], tuple | None)  # it has sides
        return is_swap and not (batched[0] or has_algorithm)

    def replaced(self, equation: Any) -> Any:
        product = self._products[id(equation.invars[0])]
        summed, batched = product.params["dimension_numbers"]
        params = {
            **product.params,
            "dimension_numbers": (summed[::-1], batched),
            "out_sharding": None,
        }
        if params["precision"]:  # one for each operand
            params["precision"] = params["precision"][::-1]
        return product.replace(invars=product.invars[::-1], outvars=equation.outvars, params=params)
