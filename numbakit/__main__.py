"""`python -m numbakit`."""

from numbakit.cli import main

if __name__ == "__main__":
    main()
