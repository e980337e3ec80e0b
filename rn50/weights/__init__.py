"""Trained weights in and out: run folders, safetensors files and the Hugging Face hub."""
