"""Reading and writing the user's files, and writing to the terminal."""
