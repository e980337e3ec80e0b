"""Writes the tensors of a PyTorch checkpoint as safetensors: python convert_pth.py IN OUT.

It runs by itself in any Python that has PyTorch 2.6 and safetensors. The loader runs no code from
the file, and builds only tensors, plain containers and what training scripts keep as their flags.
"""

import argparse
import pathlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any


def main(source: str, target: str) -> None:
    """Converts one file. Nested dicts become dotted names, such as `state_dict.fc.weight`."""
    import safetensors.torch  # noqa: PLC0415
    import torch  # noqa: PLC0415

    def tensors(content: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in content.items() if isinstance(content, Mapping) else ():
            if isinstance(value, torch.Tensor):
                yield f"{prefix}{key}", value.detach().contiguous().clone()
            elif "optim" not in str(key):
                yield from tensors(value, f"{prefix}{key}.")

    if torch.__version__ < (2, 6):
        sys.exit(f"PyTorch {torch.__version__} cannot load a pickle safely, and 2.6 can")
    with torch.serialization.safe_globals([argparse.Namespace, pathlib.PosixPath]):
        content = torch.load(source, "cpu", weights_only=True)
    safetensors.torch.save_file(dict(tensors(content, "")), target)


if __name__ == "__main__":
    main(*sys.argv[1:])
