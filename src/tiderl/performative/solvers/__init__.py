"""The solvers, which compute the next policy from a schedule's data."""
