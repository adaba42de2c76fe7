"""What both halves of the library stand on: models, memories, policies, sampling and exact values."""
