"""Draws the curves of one run or several. See --help."""

from kpconv.cli.scripts import plot_convergence

if __name__ == "__main__":
    plot_convergence()
