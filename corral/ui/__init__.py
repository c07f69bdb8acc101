"""`corral ui`: a browser page that shows and steers runs, with a file for each view."""
