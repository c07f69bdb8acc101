import pytest
import torch


@pytest.fixture(scope="session")
def meta_adam():
    """torch has a meta kernel only for Adam with a constant rate."""
    kernels = torch.library.Library("aten", "IMPL")
    operator = torch.ops.aten._fused_adam_.tensor_lr
    if not operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.Meta):
        kernels.impl("_fused_adam_.tensor_lr", lambda *_, **__: None, "Meta")
    return kernels
