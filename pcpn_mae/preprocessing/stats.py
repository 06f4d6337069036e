"""A summary of what preprocessing changed, in a few lines for any number of files."""

from collections import defaultdict

from pcpn_mae.console import escape_text
from pcpn_mae.preprocessing.sample import Sample

DROPPED = "dropped {:,} rows that are NaN, empty, invalid or withheld"
OUTLIERS = "dropped {:,} outlier points, far from the rest"
PADDED = "sparse, so padded with {:,} repeated points"
SCALE = (
    "its scale is about {{}} times {} than the training scenes', so its labels may be wrong; "
    "check --up, and convert it if it is in other units, such as feet"
)
MAX_SCALE_RATIO = 1.75  # feet give about 3, and a third of the density gives 1.3


class PreprocessStats:
    def __init__(self) -> None:
        self.counts: dict[str, list[tuple[int, str]]] = defaultdict(list)  # by message template
        self.skipped_count = 0  # invalid files

    def add_sample(self, sample: Sample, N: int) -> None:
        counts = sample.dropped_count, sample.outlier_count, N - int(sample.lengths.max())
        for template, count in zip((DROPPED, OUTLIERS, PADDED), counts, strict=True):
            if count > 0:
                self.counts[template].append((count, sample.name))

    def add_scale_ratio(self, name: str, ratio: float) -> None:
        """`ratio` is a scene's scale over that of the training scenes."""
        if max(ratio, 1 / ratio) > MAX_SCALE_RATIO:
            template = SCALE.format("larger" if ratio > 1 else "smaller")
            self.counts[template].append((round(max(ratio, 1 / ratio)), name))

    def format_messages(self, include_padding: bool = True) -> list[str]:
        """For each template, the files with the largest counts, and the number of others."""
        lines = []
        for template, files in self.counts.items():
            shown = 5 if template != PADDED else int(include_padding)  # padding loses nothing
            largest = sorted(files, key=lambda file: (-file[0], file[1]))[:shown]
            lines += [f"{escape_text(name)}: {template.format(count)}" for count, name in largest]
            if 0 < shown < len(files):
                lines[-1] += f" (and likewise {len(files) - shown:,} other files)"
        return lines
