"""`kpconv doctor`: what this installation can do, and how fast."""
