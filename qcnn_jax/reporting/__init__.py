"""HTML pages and their charts, from numbers and arrays. Nothing here runs a model."""
