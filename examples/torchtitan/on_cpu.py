"""Stands in for the parts of torchtitan 0.3 that need a GPU: its device, NCCL and FlexAttention."""

import collections
import sys
import types

import torch.nn.functional as F
from torch.distributed.fsdp import FSDPModule
from torch.nn.attention.flex_attention import AuxOutput, create_block_mask, create_mask
from torchtitan.models.common import attention

CPU = types.SimpleNamespace(
    device_count=lambda: 1,
    current_device=lambda: 0,
    get_device_name=lambda device: "CPU",
    get_device_properties=lambda device: types.SimpleNamespace(total_memory=1),
    memory_stats=lambda device: collections.defaultdict(int),
    **dict.fromkeys(
        ("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"), lambda *_: None
    ),
)


def masked_attention(q, k, v, *, block_mask, scale, enable_gqa, **_):
    """Computes what FlexAttention does, which has no backward pass on CPUs."""
    mask = create_mask(block_mask.mask_mod, len(q), 1, q.size(2), k.size(2), "cpu")
    out = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=enable_gqa)
    return out, AuxOutput()


def adapt(config):
    """Makes torchtitan train with this configuration on CPUs."""
    for name, module in list(sys.modules.items()):
        if name.startswith("torchtitan."):
            replaced = {"device_type": "cpu", "device_module": CPU}
            vars(module).update({key: replaced[key] for key in replaced.keys() & vars(module)})
    attention.FlexAttention._compiled_flex_attn = masked_attention
    attention._compiled_create_block_mask = create_block_mask
    set_factor = FSDPModule.set_gradient_divide_factor

    def set_factor_and_sum(module, factor):
        set_factor(module, factor)
        module.set_force_sum_reduction_for_comms(True)  # gloo cannot scale as it reduces

    FSDPModule.set_gradient_divide_factor = set_factor_and_sum
    config.training.disable_cuda_graphs = True
    config.training.mixed_precision_param = "float32"
    config.activation_checkpoint = None
