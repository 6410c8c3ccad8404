"""`flowtrain diff`."""

from ...rundir.storage.locations import Location


def show_diff(first: Location, second: Location) -> int:
    raise NotImplementedError
