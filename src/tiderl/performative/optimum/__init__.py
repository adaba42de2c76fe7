"""The performative optimum: the policy with the highest value in its own limit model."""
