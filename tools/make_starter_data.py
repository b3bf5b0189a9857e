"""Generates the starter's sample data: python -m tools.make_starter_data"""

import csv
import itertools
import random
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "framework" / "fw" / "cli" / "starter"
SIZES = {"train.csv": 320, "val.csv": 32}

CITIES = ["Oslo", "Lima", "Cairo", "Paris", "Tokyo", "Dublin", "Boston", "Madrid", "Perth", "Rome"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
SENTENCES = {
    "sun": "{city} will be sunny on {day}, with a high of {high} degrees.",
    "rain": "Take an umbrella in {city} on {day}: expect rain and {high} degrees.",
    "cloud": "Clouds will cover {city} on {day}, and it will reach {high} degrees.",
    "wind": "{day} will be windy in {city}, at up to {high} degrees.",
}


def rows(seed: int = 0) -> dict[str, list[tuple[str, str]]]:
    """No city, day and sky occur together in both files."""
    generator = random.Random(seed)
    cases = list(itertools.product(CITIES, DAYS, SENTENCES))
    generator.shuffle(cases)
    held_out, rest = cases[: SIZES["val.csv"]], cases[SIZES["val.csv"] :]

    def row(city: str, day: str, sky: str) -> tuple[str, str]:
        high = generator.randint(5, 35)
        record = f"city: {city} | day: {day} | sky: {sky} | high: {high}"
        return record, SENTENCES[sky].format(city=city, day=day, high=high)

    training = itertools.islice(itertools.cycle(rest), SIZES["train.csv"])
    return {"train.csv": [row(*c) for c in training], "val.csv": [row(*c) for c in held_out]}


if __name__ == "__main__":
    for name, table in rows().items():
        with (FOLDER / name).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows([("record", "forecast"), *table])
