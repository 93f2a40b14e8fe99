"""Hugging Face folders that PyTorch loads."""
