"""Demonstrations: `.demo` files, as the steps that their expert took."""
