"""Kinds that have no rule."""

from tensorferry.formats.glow.dialects.registry import IGNORED, REFUSED

_GRADIENTS = (
    *("Add", "Sub", "Mul", "Div", "Relu", "Tanh", "Sigmoid", "SoftMax", "LogSoftMax", "Regression"),
    *("AvgPool", "MaxPool", "AdaptiveAvgPool", "Convolution", "Convolution3D", "FullyConnected"),
    *("CrossEntropyLoss", "BatchNormalization", "LocalResponseNormalization", "SparseLengthsSum"),
    *("SparseLengthsWeightedSum", "BatchedPairwiseDotProduct"),
)

REFUSED.update(
    dict.fromkeys(
        ("SGD", *(f"{kind}Grad" for kind in _GRADIENTS)), "it is a training kind, with no ONNX form"
    )
)
REFUSED.update(
    dict.fromkeys(
        ("IntNBitSplitEmbeddingBags", "IntNBitSplitEmbeddingWeightedBags"),
        "the layout of its rows depends on run-time flags that are not in the file",
    )
)
REFUSED.update(
    dict.fromkeys(
        ("TFLiteCustomOperator", "ExternalFunctionCall"), "it runs code that is not in the file"
    )
)
REFUSED.update(
    dict.fromkeys(
        ("TFLiteDetectionPostProcess", "SparseLabelSplit"), "no rule reproduces its results"
    )
)
REFUSED["LookupTable"] = "it is one backend's approximation, with no portable meaning"

IGNORED["QuantizationProfile"] = "it only updates a histogram"
IGNORED["TraceEvent"] = "it only records a time"
IGNORED["_StaticPHDummyNode"] = "it only records the type of a static placeholder"
IGNORED["_ConstFoldSubgraph"] = "its result is among the weights"
