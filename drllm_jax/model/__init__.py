"""One Flax NNX decoder for Llama, Qwen2 and Qwen3, and its routers."""
