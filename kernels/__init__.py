"""Triton kernels. Installed as ``pytsm.kernels``; imported only when a GPU needs them."""
