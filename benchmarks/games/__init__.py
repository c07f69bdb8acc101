"""`make bench-games`: how many steps and seconds `--auto` needs on other people's games."""
