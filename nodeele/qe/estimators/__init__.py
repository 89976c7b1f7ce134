"""Supervised quality estimators, which are trained on human scores."""
