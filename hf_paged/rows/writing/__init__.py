"""Writing answers, so that an interrupted job loses none and no other file is harmed."""
