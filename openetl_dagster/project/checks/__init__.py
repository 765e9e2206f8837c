"""What `openetl validate` refuses in settings that are each valid alone."""
