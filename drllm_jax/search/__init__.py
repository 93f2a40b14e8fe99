"""Finding good routes for questions whose answers are known."""
