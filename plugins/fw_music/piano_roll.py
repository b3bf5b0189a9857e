"""Notes as a PNG picture."""

import io
from collections.abc import Sequence

from fw.config import import_extra
from fw_music.midi import Note


def piano_roll(notes: Sequence[Note], given_seconds: float = 0) -> bytes:
    """Darker notes are louder. The first `given_seconds` are shaded."""
    figure = import_extra("matplotlib.figure", "music").Figure((12, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="seconds", ylabel="pitch")
    corners = [
        [
            (n.start, n.pitch - 0.45),
            (n.end, n.pitch - 0.45),
            (n.end, n.pitch + 0.45),
            (n.start, n.pitch + 0.45),
        ]
        for n in notes
    ]
    bars = import_extra("matplotlib.collections", "music").PolyCollection(
        corners, array=[note.velocity for note in notes], cmap="viridis_r", clim=(1, 127)
    )
    axes.add_collection(bars)
    if given_seconds:
        axes.axvspan(0, given_seconds, color="0.9", zorder=0, label="given")
        axes.legend(loc="upper right")
    axes.set_yticks(range(24, 109, 12), [f"C{octave}" for octave in range(1, 9)])
    axes.set(xlim=(0, max((note.end for note in notes), default=1)), ylim=(20, 109))
    axes.grid(axis="y", color="0.85")
    axes.set_axisbelow(True)
    figure.colorbar(bars, label="velocity", pad=0.01)
    figure.savefig(file := io.BytesIO(), format="png", dpi=100)
    return file.getvalue()
