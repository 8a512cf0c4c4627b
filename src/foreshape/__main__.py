"""`python -m foreshape`."""

from foreshape.cli import main

main(prog_name="foreshape")
