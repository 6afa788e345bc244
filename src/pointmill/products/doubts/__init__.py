"""Finding the places where a survey's classes are likely to be wrong, with no reference labels."""
