"""Text, tables and progress bars for the terminal."""
