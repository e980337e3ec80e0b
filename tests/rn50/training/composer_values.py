"""Writes what Composer computes for fixed inputs. Run it where `mosaicml` is installed."""

from pathlib import Path

import numpy as np
import torch
from composer import functional
from composer.algorithms import EMA
from composer.algorithms.blurpool import BlurConv2d, BlurMaxPool2d
from composer.loss import binary_cross_entropy_with_logits
from composer.models import Initializer
from composer.optim import DecoupledSGDW
from torchvision.models import resnet18

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
values = {}

logits, labels = (4 * torch.randn(6, 10)).requires_grad_(), torch.randint(10, (6,))
loss = binary_cross_entropy_with_logits(logits, functional.smooth_labels(logits, labels, 0.08))
loss.backward()
values |= {"logits": logits, "labels": labels, "loss": loss, "logits_grad": logits.grad}

weights, grads, rates = torch.randn(12), torch.randn(5, 12), torch.tensor([0.1, 1, 2.048, 1.5, 0.3])
parameter = torch.nn.Parameter(weights.clone())
optimizer = DecoupledSGDW([parameter], lr=2.048, momentum=0.875, weight_decay=5e-4)
for grad, rate in zip(grads, rates, strict=True):
    parameter.grad, optimizer.param_groups[0]["lr"] = grad, rate.item()
    optimizer.step()
values |= {"weights": weights, "grads": grads, "rates": rates, "stepped": parameter}

for name, layer, channels in (
    ("pool", BlurMaxPool2d(3, stride=2, padding=1), 2),
    ("conv3", BlurConv2d(16, 2, 3, stride=2, padding=1, bias=False), 16),
    ("conv1", BlurConv2d(16, 2, 1, stride=2, bias=False), 16),
):
    x = torch.randn(1, channels, 7, 6, requires_grad=True)
    y = layer.double()(x)
    y.backward(y)
    seen = {"x": x, "y": y, "grad": x.grad}
    values |= {f"{name}_{key}": array.permute(0, 2, 3, 1) for key, array in seen.items()}
    if name != "pool":
        values[f"{name}_kernel"] = layer.conv.weight.permute(2, 3, 1, 0)

network = resnet18()
for kind in ("kaiming_normal", "bn_uniform", "linear_log_constant_bias"):
    network.apply(Initializer(kind).get_initializer())
for name, tensor in network.named_parameters():
    values[f"init_{name}"] = torch.stack([tensor.mean(), tensor.std()])

# A half-life of 100 batches, updated every 20, is the smoothing that Composer's EMA works out.
smoothing = EMA(half_life="100ba", update_interval="20ba").smoothing
live, average, history = torch.nn.BatchNorm1d(3), torch.nn.BatchNorm1d(3), torch.randn(60, 2, 3)
for step, (scale, mean) in enumerate(history, 1):
    live.weight.data, live.running_mean = scale, mean
    if step % 20 == 0:
        functional.compute_ema(live, average, smoothing)
values |= {"history": history, "average": torch.stack([average.weight, average.running_mean])}

arrays = {name: tensor.detach().numpy() for name, tensor in values.items()}
np.savez_compressed(Path(__file__).with_suffix(".npz"), **arrays)
