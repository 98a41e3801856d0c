"""Traced code as a value: tools for jaxprs, and functions that compare by their equations."""
