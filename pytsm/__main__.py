"""``python -m pytsm``, which is also how torchrun starts the command."""

from pytsm.cli import main

main()
