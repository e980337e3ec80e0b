import numpy as np

import rn50
from rn50.models.classifier import Classifier
from rn50.models.spec import ModelSpec
from rn50.training import evaluation


def test_an_image_with_no_class_is_right_if_none_is_predicted():
    spec = ModelSpec.of(rn50.load_config("demo", data__multi_label=True), "ab")
    classifier = Classifier(spec, label_sets=((), (1,)))
    logits = np.float32([[-1, -2], [-1, 2], [-1, 2], [-1, -2]])
    labels = np.int32([0, 0, 1, -1])  # The last is padding.
    sums, each = evaluation.sums_of_logits(classifier, {}, logits, labels)
    assert (each["ranks"] < 5).tolist() == [True, False, True, False]
    assert (sums["top1"].item(), sums["count"].item()) == (2, 3)
