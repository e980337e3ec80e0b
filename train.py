"""Trains a model: `python train.py --config=configs/demo.py`. The same as `rn50 train`."""

from rn50.cli.main import main

if __name__ == "__main__":
    main("train")
