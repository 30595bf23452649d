"""Private: labelling whole clouds. `kpconv` exports Predictor and ModelTester."""
