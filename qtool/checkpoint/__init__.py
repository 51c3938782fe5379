"""Reading a model's tensors, however they were saved, under Hugging Face's names."""
