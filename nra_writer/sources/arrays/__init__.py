"""Files of arrays, whose first axis counts the samples."""
