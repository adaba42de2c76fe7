"""The search for the best finite-state controller with a given period and number of nodes."""
