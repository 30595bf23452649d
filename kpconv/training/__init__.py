"""Private: training. `kpconv` exports prepare and ModelTrainer."""
