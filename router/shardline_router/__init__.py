"""HTTP, text in and out, balancing and admission."""
