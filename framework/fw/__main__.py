import sys

from fw.cli import main

sys.exit(main())
