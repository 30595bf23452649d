"""Labelling whole clouds. `kpconv` exports Predictor and ModelTester."""
