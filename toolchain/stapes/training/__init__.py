"""The built-in networks in torch, and how they are trained."""
