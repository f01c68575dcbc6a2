"""Result directories and saved corrections."""
