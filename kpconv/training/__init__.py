"""Training. `kpconv` exports prepare and ModelTrainer."""
