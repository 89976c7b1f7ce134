"""The functions and result classes that `import nodeele` exports."""
