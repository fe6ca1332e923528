"""Reading rows from a file, one at a time and as often as needed."""
