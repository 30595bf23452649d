"""Draws a deformable kernel at one place. See --help."""

from kpconv.cli.scripts import visualize_deformations

if __name__ == "__main__":
    visualize_deformations()
