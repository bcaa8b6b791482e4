"""`python -m squall`, which is how `torchrun -m squall` starts the command."""

from squall.cli import main

if __name__ == "__main__":
    main()
