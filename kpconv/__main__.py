"""`python -m kpconv`, which is how torchrun starts it."""

from kpconv.cli import main

if __name__ == "__main__":
    main()
