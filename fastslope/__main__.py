import sys

from fastslope.cli import main

sys.exit(main())
