"""Writes the short generated scales that the GAN's smoke experiment trains on."""

from pathlib import Path

from fw_music.midi import Note, midi_bytes

FOLDER = Path(__file__).parents[1] / "experiments" / "gan" / "scales"
MAJOR = (0, 2, 4, 5, 7, 9, 11, 12)

if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for number, (root, count) in enumerate([(60, 8), (62, 5), (55, 7), (60, 4), (57, 6)], 1):
        notes = [Note(n / 4, (n + 1) / 4, root + MAJOR[n], 60 + n % 2 * 20) for n in range(count)]
        (FOLDER / f"{number}.mid").write_bytes(midi_bytes(notes))
