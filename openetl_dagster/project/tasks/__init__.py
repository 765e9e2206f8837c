"""What commands do with a project, besides running it."""
