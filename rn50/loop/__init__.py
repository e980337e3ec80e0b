"""What the training loop calls on: compiling its steps, watching them, and saving."""
