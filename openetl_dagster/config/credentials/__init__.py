"""The vault, and the secret stores that its entries can name."""
