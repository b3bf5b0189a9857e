"""One rank of the `ranks` check."""

import sys
from pathlib import Path

from fw.testing.two_ranks import main

main(Path(sys.argv[1]))
