"""What `use_kernels` does to the models of Hugging Face transformers."""
