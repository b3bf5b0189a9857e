"""Writing a model for other libraries, and checking what was written."""
