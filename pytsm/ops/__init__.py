"""One op for each kernel: checks, backend choice, autograd and a plain-torch reference."""
