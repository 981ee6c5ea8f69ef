"""The ops' ties to PyTorch. Private: use the names that `warploom` exports."""
