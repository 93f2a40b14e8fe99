"""A run: its questions and model, its workdir, and its four stages."""
