"""Steps over Arrow batches: transformations, validation and masks."""
