"""CSV and its relatives: from bytes to text, to a layout, to cells, to typed values."""
