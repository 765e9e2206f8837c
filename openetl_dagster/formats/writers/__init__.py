"""One writer for each family of formats. `formats.writing` chooses between them."""
