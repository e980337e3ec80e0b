"""Loads an export strictly in torchvision and timm, and stores their logits for some images."""

import sys

import numpy as np
import timm
import torch
import torchvision
from safetensors.torch import load_file

network, weights, images, output = sys.argv[1:]
tensors, logits = load_file(weights), []
classes = len(tensors["fc.bias"])
for build in (torchvision.models.get_model, timm.create_model):
    model = build(network, num_classes=classes)
    model.load_state_dict(tensors, strict=True)
    with torch.no_grad():
        logits.append(model.eval()(torch.from_numpy(np.load(images)).permute(0, 3, 1, 2)))
np.save(output, np.stack(logits))
