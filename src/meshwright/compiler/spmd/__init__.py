"""Passes that give values their layouts and put collectives between them."""
