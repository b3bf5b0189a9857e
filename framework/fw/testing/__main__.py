"""One rank of the `ranks` check."""

import sys
from pathlib import Path

from fw.testing.rank import main

main(Path(sys.argv[1]))
