"""Draws a deformable kernel at one place. See --help."""

from kpconv.cli._utils import visualize_deformations

if __name__ == "__main__":
    visualize_deformations()
