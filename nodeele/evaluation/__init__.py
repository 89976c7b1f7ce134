"""Cross-validation of judges and comparison of systems, with confidence intervals and tests."""
