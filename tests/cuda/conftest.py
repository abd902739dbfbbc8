import pytest

from tests.cuda.emulation import emulate


@pytest.fixture(params=["emulated", "reversed", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """Where tensors take the CUDA kernels: the emulator in both thread orders, or a GPU."""
    if request.param == "gpu":
        yield "cuda"
    else:
        with emulate(reverse=request.param == "reversed"):
            yield "cpu"
