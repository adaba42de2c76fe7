"""Model files, policy files, logs and Gymnasium."""
