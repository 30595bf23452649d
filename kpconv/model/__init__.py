"""Private: a trained model on disk."""
