"""airbench94's model and update in PyTorch, a peer for speed and a reference for arithmetic."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

STEPS, STEM_BIAS_STEPS, BATCH_SIZE = 200, 75, 2000


class Airbench(nn.Module):
    """The model, with random weights. It takes normalised NCHW images."""

    def __init__(self) -> None:
        super().__init__()
        widths = [24, 64, 64, 256, 256, 256, 256]
        self.stem = nn.Conv2d(3, 24, 2)
        self.convs = nn.ModuleList(
            nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
            for inputs, outputs in zip(widths, widths[1:], strict=False)  # noqa: RUF007
        )
        self.norms = nn.ModuleList(nn.BatchNorm2d(width, 1e-12, 0.4) for width in widths[1:])
        self.head = nn.Linear(256, 10, bias=False)
        for layer in (self.stem, *self.norms):
            layer.weight.requires_grad = False

    def forward(self, x: Tensor) -> Tensor:
        """The logits of those images."""
        x = functional.gelu(self.stem(x))
        for number, (conv, norm) in enumerate(zip(self.convs, self.norms, strict=True)):
            x = conv(x) if number % 2 else functional.max_pool2d(conv(x), 2)
            x = functional.gelu(norm(x))
        return self.head(functional.max_pool2d(x, 3).flatten(1)) / 256


class Training:
    """Updates a model: by Muon for the 3x3 filters, and by PyTorch's SGD for the rest."""

    def __init__(self, model: Airbench) -> None:
        self._model = model
        self._velocities = [torch.zeros_like(conv.weight) for conv in model.convs]
        self._peaks = 0.053, 0.053, 0.67
        groups = [model.stem.bias], [norm.bias for norm in model.norms], [model.head.weight]
        settings = [
            {"params": group, "weight_decay": 2e-6 * BATCH_SIZE / peak}
            for group, peak in zip(groups, self._peaks, strict=True)
        ]
        self._sgd = torch.optim.SGD(settings, momentum=0.85, nesterov=True)

    def step(self, number: int, images: Tensor, labels: Tensor) -> float:
        """Takes that step, counted from 0, and returns the mean loss before it."""
        self._model.zero_grad()
        loss = functional.cross_entropy(self._model(images), labels, label_smoothing=0.2)
        (BATCH_SIZE * loss).backward()
        lengths = STEM_BIAS_STEPS, STEPS, STEPS
        for group, peak, length in zip(self._sgd.param_groups, self._peaks, lengths, strict=True):
            group["lr"] = peak * max(1 - number / length, 0)
        self._sgd.step()
        with torch.no_grad():
            for conv, velocity in zip(self._model.convs, self._velocities, strict=True):
                weight = conv.weight
                velocity.copy_(0.6 * velocity + weight.grad)
                direction = _orthogonalized((weight.grad + 0.6 * velocity).flatten(1))
                weight *= math.sqrt(len(weight)) / weight.norm()
                weight -= 0.24 * (1 - number / STEPS) * direction.reshape(weight.shape)
        return float(loss.detach())


def _orthogonalized(matrix: Tensor) -> Tensor:
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(3):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=3.4445)
    return matrix
