"""One command a file. Its function `command` takes the name of the file."""
