"""The HTML page of `Plan.report`."""
