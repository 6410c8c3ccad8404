"""Finding out which class of an object defines a member."""


def _depth(instance: object, member: str) -> int:
    """0 if the instance itself has the member, 1 if its class does, and so on up the bases."""
    namespaces = [vars(instance), *map(vars, type(instance).__mro__)]
    return next(depth for depth, namespace in enumerate(namespaces) if member in namespace)


def overrides(instance: object, member: str, base: type) -> bool:
    """True if the instance has a member of its own in place of the one that `base` defines."""
    return member in vars(instance) or getattr(type(instance), member) is not getattr(base, member)


def describes(instance: object, declaration: str, method: str) -> bool:
    """True unless a subclass overrides `method` and merely inherits the `declaration` about it.

    What a base class declares about its own method need not hold for a replacement.
    """
    return _depth(instance, declaration) <= _depth(instance, method)
