"""Writing logged pictures and texts as plain files."""

from ..base import Monitor


class SampleWriter(Monitor):
    """Writes what `put_image`, `put_figure` and `put_text` log, as files in the run's folder."""
