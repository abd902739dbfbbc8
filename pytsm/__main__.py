"""``python -m pytsm``, which is also how torchrun starts the command."""

import sys

from pytsm.cli import main

sys.exit(main())
