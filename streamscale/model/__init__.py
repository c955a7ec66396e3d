"""The result of a fit: a plan of steps for each column, and the statistics behind it."""
