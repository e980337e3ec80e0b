"""For few labels and pretrained weights: the probe, the final score, and the audit."""
