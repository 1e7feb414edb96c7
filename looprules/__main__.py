"""`python -m looprules`."""

from looprules.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
