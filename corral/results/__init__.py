"""Reading the folders of runs, for the commands and the browser page."""
