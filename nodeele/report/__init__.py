"""Renderers that turn results into text, JSON, HTML, LaTeX and figures."""
