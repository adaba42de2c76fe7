"""Text, plots and the HTML report of an update or an assessment."""
