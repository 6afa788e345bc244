"""One module for each command, with the function that does its work."""
