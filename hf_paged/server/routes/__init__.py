"""One module for each family of routes, with the bodies that they take."""
