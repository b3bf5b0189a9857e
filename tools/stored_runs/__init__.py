"""Has a released `fw` write the runs, exports and sweeps under `tests/release/stored/`.

Install the release into an environment of its own, and use that environment's Python:

    mkdir /tmp/first && git archive 08a8f54 | tar -x -C /tmp/first
    python -m venv /tmp/first/env && /tmp/first/env/bin/pip install '/tmp/first[dev]'
    /tmp/first/env/bin/python -m tools.stored_runs 08a8f54 [CASE ...]

Write `08a8f54` before `08b3b96`, which goes on with two of its runs. Base models and data are
written only where they are missing, since every stored run has their hashes. What is stored stays
as it is: name the cases that are new.

Each case has the release's own figures in `expected.json`. The one change to what the release wrote
is that paths become relative and the system loses its version, with the checksums that follow.
"""
