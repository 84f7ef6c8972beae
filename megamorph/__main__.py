"""`python -m megamorph`."""

from megamorph.cli import main

main()
