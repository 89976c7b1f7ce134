"""Human evaluation: sampling segments, writing judgment sheets and reading them back."""
