"""Playing exported models and scoring them."""
