"""Text processing: normalisation, tokenisation, language tags and n-gram statistics."""
