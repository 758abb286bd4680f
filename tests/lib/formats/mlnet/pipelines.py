"""Small pipelines in layouts that no sample has, and that the judge's release does not train.

Every learned number comes from `learned`, and every term starts with SECRET, so a search of a
scrubbed file can tell whether any is left.
"""

import itertools
import re
from dataclasses import dataclass

import numpy as np
from onnx import numpy_helper, parser

from tensorferry.blob import Memory
from tensorferry.formats.mlnet.build import chain, component, model, write_model
from tensorferry.formats.mlnet.codecs import CODECS, ColumnType
from tensorferry.formats.mlnet.component import Component, numbered
from tensorferry.formats.mlnet.components.lookups import Table
from tensorferry.formats.mlnet.components.ngrams import Dictionary
from tensorferry.formats.mlnet.embedded import Embedded, SavedModel
from tensorferry.formats.mlnet.forest import Forest
from tensorferry.formats.mlnet.idv import Annotation, Column, Schema
from tensorferry.formats.mlnet.learned import Bins
from tensorferry.formats.mlnet.values import Sparse, Values
from tests.lib.formats.tensorflow import graphs

SECRET = "sécret"
SECRETS = [SECRET.encode(), SECRET.encode("utf-16-le")]
NAN, INF = float("nan"), float("inf")

_generator = np.random.default_rng(5)
_term_numbers = itertools.count()


def secret(values, element_type="float32"):
    array = np.asarray(values, element_type)
    SECRETS.extend(each.tobytes() for each in array.ravel() if np.isfinite(each))
    return Values.of(element_type, array)


def learned(*shape, element_type="float32", low=-1.0, high=1.0):
    return secret(_generator.uniform(low, high, shape), element_type)


def terms(count):
    return Values.of_strings([f"{SECRET} 🌲{next(_term_numbers)}" for _ in range(count)])


def typed(element_type="float32", *dims, keys=None):
    return ColumnType(CODECS[element_type], dims or None, keys)


def pair(output, source=None, **more):
    return {"output": output, "input": source or output, **more}


def mapping(loader, version, *columns, children=None, **fields):
    return component(loader, version, {"columns": list(columns), **fields}, children)


def concat(*inputs):
    parts = [{"input": name, "alias": None} for name in inputs]
    return mapping("ConcatTransform", (1, 3), {"output": "Features", "parts": parts})


def to_key(output, source, values, version=(1, 3), as_text=0):
    row = {"typed": 0, "count": values.count, "terms": values}
    if not isinstance(values.data, list):
        row |= {"typed": 1, "type": typed(values.element_type)}
    manager = component("TermManager", (1, 2), {"vocabularies": [row]})
    manager.entries["Terms.txt"] = Memory(SECRET.encode())
    column = pair(output, source, as_text=as_text)
    return mapping("TermTransform", version, column, children={"Vocabulary": manager})


def one_hot(name, bag=0, version=(1, 2)):
    return mapping("KeyToVectorTransform", version, pair(name, bag=bag), float_size=4)


def normalizer(name, column, function):
    kind = list(CODECS.values()).index(column.item) + 1
    row = pair(name, is_vector=bool(column.dims), kind=kind, dims=list(column.dims or ()))
    return mapping("Normalizer", (1, 2), row, children={"Normalizer_000": function})


def affine(size, slots=None):
    count = size if slots is None else len(slots)
    fields = {"float_size": 4, "size": size, "listed": -1 if slots is None else count}
    fields |= {"scales": learned(count), "offsets": learned(count)}
    return component("AffineNormExec", (1, 3), fields | {"slots": Values.of("int32", slots or [])})


def cdf(size, element_type, log):
    fields = {"float_size": np.dtype(element_type).itemsize, "log": log, "size": size}
    fields["means"] = learned(size, element_type=element_type)
    fields["deviations"] = learned(size, element_type=element_type, low=0.5)
    return component("CdfNormalizeFunction", (1, 1), fields)


def binning(counts, element_type, fix_zero):
    each = [[*np.sort(_generator.uniform(-2, 2, count - 1)), INF] for count in counts]
    bins = Bins(np.array(counts, np.int32), secret(np.concatenate(each), element_type))
    fields = {"float_size": np.dtype(element_type).itemsize, "bins": bins}
    inner = {"BinNormalizer": component("BinNormExec", (1, 1), fields)}
    return component("BinNormalizeFunction", (1, 1), {"fix_zero": fix_zero}, inner)


def sparse(shape, *rows):
    starts = np.cumsum([0, *map(len, rows)], dtype=np.int32)
    indices = np.array([index for row in rows for index in row], np.int32)
    return Sparse(shape, starts, indices, learned(indices.size))


def linear(size, loader="Linear2CExec", weights=None, **more):
    fields = {"float_size": 4, "bias": learned(), "features": size}
    version = {"Linear2CExec": (2, 2), "OlsLinearRegressionExec": (1, 1)}.get(loader, (2, 1))
    return component(loader, version, fields | {"weights": weights or learned(size)} | more)


def with_statistics(predictor, version):
    size = predictor["features"]
    fields = {"parameter_count": 2, "training_rows": secret(987654321987, "int64")}
    fields |= {"deviance": learned(), "null_deviance": learned(), "has_errors": 0}
    fields |= {"standard_errors": learned(2), "error_length": size + 1}
    fields |= {"error_indices": Values.of("int32", [0, 2]), "bias": learned(), "dense": 1}
    fields |= {"features": size, "weights": learned(size)}
    predictor.children["ModelStats"] = component("LinearModelStats", version, fields)
    return predictor


def platt():
    slope, offset = (learned(element_type="float64") for _ in range(2))
    return component("PlattCaliExec", (1, 1), {"slope": slope, "offset": offset})


def naive():
    fields = {"bin_width": learned(low=0.3, high=0.4), "minimum": learned(high=-0.5)}
    fields |= {"float_size": 4, "probabilities": learned(5, low=0)}
    return component("NaiveCaliExec", (1, 1), fields)


def isotonic():
    edges = np.sort(_generator.uniform(-2, 2, 8)).reshape(4, 2)
    pieces = secret(np.column_stack([edges, np.sort(_generator.uniform(0, 1, 4))]))
    return component("PAVCaliExec", (1, 1), {"float_size": 4, "count": 4, "pieces": pieces})


def calibrated(predictor, calibrator, loader="CaliPredExec"):
    return component(loader, (1, 1), {}, {"Predictor": predictor, "Calibrator": calibrator})


def prediction(loader, predictor, size, labels=None, **fields):
    names = Annotation.of(typed("string", size), terms(size))
    columns = [Column("Features", typed("float32", size), {"SlotNames": names})]
    if labels:
        values = Annotation.of(typed(labels.element_type, labels.count), labels)
        columns.append(Column("Label", typed("uint32", keys=labels.count), {"KeyValues": values}))
    fields |= {"feature_column": "Features", "TrainSchema": Schema(columns)}
    fields["label_column"] = "Label" if labels else None
    return component(loader, (1, 1), fields, {"Model": predictor})


def binary(predictor, size=3, tested="Score"):
    threshold = learned(low=0.3, high=0.6)
    return prediction(
        "BinaryPredXfer", predictor, size, threshold=threshold, threshold_column=tested
    )


def regression(size, **more):
    return prediction("RegressionPredXfer", linear(size, "LinearRegressionExec", **more), size)


def multiclass(predictor, labels):
    to_value = mapping("KeyToValueTransform", (1, 1), pair("PredictedLabel"))
    return chain(prediction("MulticlassPredXfer", predictor, 3, labels), to_value)


def step_at_30():
    """An isotonic calibrator whose probability is 0 for any score below 30."""
    pieces = Values.of("float32", [[-1, 30, 0], [31, 32, 1]])
    return component("PAVCaliExec", (1, 1), {"float_size": 4, "count": 2, "pieces": pieces})


def one_versus_all(mode, calibrator=platt):
    children = {name: calibrated(linear(3), calibrator()) for name in numbered("SubPredictor", 3)}
    return component("OVAExec", (1, 1), {"float_size": 4, "mode": mode, "classes": 3}, children)


def onnx_model(text, **weights):
    proto = parser.parse_model(text)
    for name, values in weights.items():
        proto.graph.initializer.append(numpy_helper.from_array(values.array(), name))
    return proto.SerializeToString()


def mlp(opset=9, source="Features", result="y", rows="1"):
    """It subtracts a mean over all its axes, so running a batch through it at once goes wrong."""
    text = f"""<ir_version: 4, opset_import: ["": {opset}]>
        g (float[{rows}, 3] {source}) => (float[{rows}, 3] {result}) {{
            h = MatMul({source}, W)  m = ReduceMean(h)  {result} = Sub(h, m) }}"""
    return onnx_model(text, W=learned(3, 3))


def onnx_step(data, inputs, outputs):
    fields = {"inputs": inputs, "outputs": outputs, "shapes": []}
    return component("OnnxTransform", (1, 2), fields | {"OnnxModel": Embedded(Memory(data))})


def random_trees(count, leaves):
    """Each split takes one of the leaves so far, as the trainers' do."""
    sides = np.zeros((count, leaves - 1, 2), int)
    for tree in sides:
        for node in range(leaves - 1):
            leaf = ~_generator.integers(node + 1)
            tree[tree == leaf] = node
            tree[node] = leaf, ~(node + 1)
    nodes, values = count * (leaves - 1), learned if count < 100 else _not_secret
    return Forest.of(
        leaf_counts=[leaves] * count,
        left=sides[..., 0].ravel(),
        right=sides[..., 1].ravel(),
        features=_generator.integers(3, size=nodes),
        thresholds=values(nodes).array(),
        missing_values=values(nodes).array(),
        leaves=values(nodes + count, element_type="float64").array().copy(),
    )


def _not_secret(count, element_type="float32"):
    """For so many numbers that some would occur in any file by chance."""
    return Values.of(element_type, _generator.uniform(-1, 1, count))


def ensemble(loader, version, trees):
    fields = {"float_size": 4, "trees": trees, "bias": learned(element_type="float64")}
    fields |= {"initialization": SECRET, "arguments": SECRET, "features": 3}
    return component(loader, version, fields | {"has_quantiles": 1, "samples_per_leaf": 9})


def dictionary(*grams):
    return Dictionary(
        np.array([len(each) for each in grams]), np.array([*itertools.chain(*grams)], int)
    )


def ngrams(output, source, version, *grams):
    row = pair(output, source, length=2, skips=0, weighting="tf", ngrams=dictionary(*grams))
    row |= {"has_length_1": 1, "has_length_2": 1, "inverse_frequencies": Values.of("float64", [])}
    return mapping("NgramTransform", version, row, float_size=4)


def loader_of(columns):
    settings = {"threads": 0, "row_index_column": None, "shuffle_blocks": 4.0}
    return component("BinaryLoader", (1, 3), settings | {"Schema.idv": Schema(columns)})


def as_data_transform(step):
    """ML.NET's old pipelines hold some steps as they are, and the others inside a mapper."""
    is_old = re.search("Columns|Idx|Filter|Scor|Shuffle|Label|GenNum|Nop", step.loader)
    return step if is_old else component("RowToRowMapper", (1, 1), {}, {"Mapper": step})


def wrapped(loader, columns, *steps):
    children = dict(zip(numbered("Step", len(steps)), map(as_data_transform, steps), strict=True))
    return component(
        loader, (1, 1), {"steps": len(steps)}, children | {"Loader": loader_of(columns)}
    )


def scorer(loader, version, mapper, predictor, kind, names=None):
    inner = component(mapper, (1, 2), {}, {"Predictor": predictor})
    if names:
        fields = {"type": typed("string", names.count), "class_names": names}
        fields["annotation"] = "TrainingLabelValues"
        inner = component("LabelSlotNameMapper", (1, 2), fields, {"InnerMapper": inner})
    fields = {"suffix": "", "roles": [{"role": "Feature", "column": "Features"}], "float_size": 4}
    fields |= {"score_kind": kind, "threshold_column": "Score", "threshold": learned()}
    return component(loader, version, fields, {"SchemaBindableMapper": inner})


def legacy(columns, predictor, *steps):
    children = dict(
        zip(numbered("Transform", len(steps)), map(as_data_transform, steps), strict=True)
    )
    children["Loader"] = loader_of(columns)
    fields = {"float_size": 4, "steps": [{"tag": SECRET, "arguments": SECRET} for _ in steps]}
    loader = component("PipeDataLoader", (1, 2), fields, children)
    roles = (
        "#@ TextLoader{header+ sep=tab col=Role:TX:0 col=Column:TX:1}\nRole\tColumn\nFeature\tV\n"
    )
    entries = {"RoleMapping.txt": roles, "Command.txt": SECRET, "Version.txt": SECRET}
    blobs = {f"TrainingInfo/{name}": Memory(text.encode()) for name, text in entries.items()}
    tops = {"DataLoaderModel": loader} | ({"Predictor": predictor} if predictor else {})
    return Component(None, None, tops, blobs)


@dataclass
class Case:
    data: bytes
    rows: list
    outputs: set


_VECTORS = [*_generator.uniform(-2.5, 2.5, (12, 3)).tolist(), [0, 0, 0], [1, NAN, 2], [-40, 0, 40]]
FEATURES = [Column("Features", typed("float32", 3))]
_BINARY = "PredictedLabel", "Score", "Probability"


def case(columns, steps, outputs, **values):
    values = values or {columns[0].name: _VECTORS}
    rows = [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]
    root = steps if isinstance(steps, Component) else model(columns, chain(*steps))
    return Case(write_model(root).whole(), rows, set(outputs))


def _predictor_cases():
    yield (
        "platt",
        case(FEATURES, [binary(calibrated(linear(3), platt()), 3, "Probability")], _BINARY),
    )
    yield "naive", case(FEATURES, [binary(calibrated(linear(3), naive()))], _BINARY)
    yield "isotonic", case(FEATURES, [binary(calibrated(linear(3), isotonic()))], _BINARY)
    step = component("PavCalibratTransf", (1, 1), {}, {"Calibrator": isotonic()})
    step.children["Calibrator"].key = "Model.bin"  # as ML.NET itself saves this one
    yield "calibrator step", case(FEATURES, [binary(linear(3)), step], _BINARY)
    for version in ((1, 1), (1, 2)):
        thin = with_statistics(linear(3, weights=sparse((3,), [0, 2])), version)
        yield f"sparse, statistics 1.{version[1]}", case(FEATURES, [binary(thin)], _BINARY[:2])
    yield "no weights", case(FEATURES, [regression(3, weights=sparse((3,), []))], ["Score"])
    poisson = prediction("RegressionPredXfer", linear(3, "PoissonRegressionExec"), 3)
    yield "poisson", case(FEATURES, [poisson], ["Score"])
    for mode in range(3):
        steps = [multiclass(one_versus_all(mode), terms(3))]
        yield f"one versus all, mode {mode}", case(FEATURES, steps, _BINARY[:2])
    fields = {"float_size": 4, "features": 3, "classes": 3, "biases": learned(3)}
    fields |= {"weights": sparse((3, 3), [0, 1], [], [2]), "LabelNames": terms(3)}
    steps = [multiclass(component("MulticlassLinear", (1, 1), fields), learned(3))]
    yield "csr, float labels", case(FEATURES, steps, _BINARY[:2])
    columns = [Column("V", typed("float32", 3))]
    root = legacy(
        columns, calibrated(linear(3), platt()), normalizer("V", columns[0].type, affine(3))
    )
    yield "legacy", case(columns, root, _BINARY)


def _normalizer_cases():
    functions = {
        "affine": ("float32", affine(3)),
        "affine, some slots": ("float32", affine(3, [0, 2])),
        "cdf": ("float32", cdf(3, "float32", 0)),
        "log cdf, double": ("float64", cdf(3, "float64", 1)),
        "bins": ("float32", binning([1, 4, 9], "float32", 0)),
        "bins from zero, double": ("float64", binning([2, 5, 17], "float64", 1)),
    }
    for name, (element_type, function) in functions.items():
        columns = [Column("V", typed(element_type, 3))]
        yield name, case(columns, [normalizer("V", columns[0].type, function)], ["V.output"])
    for dims in ((), (3,)):
        row = pair(
            "W", "Features", type=typed("float32", *dims), replacement=learned(*dims or (1,))
        )
        yield f"replace {dims}", case(FEATURES, [mapping("NAReplaceTransform", (1, 2), row)], ["W"])


def _vocabulary_cases():
    words = terms(3)
    a, b, c = words.data
    texts = [[a, b], [c, c], ["", "other"], [b, a.upper()]]
    for bag, size in ((0, 12), (1, 6)):
        steps = [to_key("T", "T", words), one_hot("T", bag), concat("T", "T"), regression(size)]
        yield f"bag {bag}", case([Column("T", typed("string", 2))], steps, ["Score"], T=texts)
    numbers = {
        "int64": secret([7 << 40 | 12345, -(3 << 50) - 77, 2**63 - 7654321], "int64"),
        "float32": learned(5),
        "float64": learned(4, element_type="float64"),
        "bool": Values.of("bool", [True]),
        "uint8": Values.of("uint8", [255, 0, 9]),
    }
    for name, values in numbers.items():
        others = {"bool": [False], "uint8": [1], "int64": [0, 2**63 - 1]}.get(name, [NAN, INF, 0])
        back = mapping("KeyToValueTransform", (1, 1), pair("Back", "Key"))
        steps = [to_key("Key", "N", values, as_text=name in ("int64", "bool")), back]
        rows = [*values.array().tolist(), *others]
        yield f"{name} terms", case([Column("N", typed(name))], steps, ["Key", "Back"], N=rows)


def _column_cases():
    types = {"I": typed("int16"), "B": typed("bool"), "D": typed("float64", 2)}
    types |= {"K": typed("uint8", keys=3), "Unused": typed("string")}
    casts = [pair(name, kind=9) for name in "IBD"]
    old_concat = {"output": "Features", "inputs": [*"IBD", "Hot"], "aliases": {1: "flag"}}
    flags = {"keep": 1, "keep_hidden": 0, "ignore_missing": 0}
    steps = [
        mapping("ConvertTransform", (1, 4), pair("I", kind=7)),
        mapping("ConvertTransform", (1, 2), *casts, float_size=4),
        mapping("CopyTransform", (1, 1), pair("Hot", "K")),
        one_hot("Hot", version=(1, 1)),
        mapping("ConcatTransform", (1, 2), old_concat, float_size=4),
        component("SelectColumnsTransform", (1, 1), flags | {"names": ["Features"]}),
        regression(7),
    ]
    values = {"I": [-3, 0, 9], "B": [True, False, True], "D": [[0.1, 2]] * 3, "K": [1, 0, 3]}
    yield "old layouts", case([Column(*each) for each in types.items()], steps, ["Score"], **values)


def _embedded_cases():
    yield "onnx", case(FEATURES, [onnx_step(mlp(rows="N"), ["Features"], ["y"])], ["y"])
    steps = [
        onnx_step(mlp(7, "x", "y"), ["x"], ["y"]),
        onnx_step(mlp(11, "y", "z"), ["y"], ["z"]),
        concat("y", "z"),
        regression(6),
    ]
    yield "two onnx opsets", case([Column("x", typed("float32", 3))], steps, ["Score"])


def _old_model_cases():
    versions = {"FastTreeRegressionExec": (1, 2, 4), "FastTreeTweedieExec": (1, 2)}
    for loader, minors in (versions | {"FastForestRegressionExec": (1, 2, 3, 5)}).items():
        for minor in minors:
            step = prediction(
                "RegressionPredXfer", ensemble(loader, (1, minor), random_trees(3, 5)), 3
            )
            yield f"{loader} 1.{minor}", case(FEATURES, [step], ["Score"])
    row = pair(
        "Features", features=3, rank=3, eigenvectors=learned(3, 3), projected_mean=learned(3)
    )
    fields = {"float_size": 4, "clusters": 2, "features": 3, "centroids": learned(2, 3)}
    k_means = component("KMeansPredictor", (1, 1), fields)
    steps = [
        mapping("PcaTransform", (1, 1), row, float_size=4),
        prediction("ClusteringPredXfer", k_means, 3),
    ]
    yield "pca and k-means 1.1", case(FEATURES, steps, _BINARY[:2])

    plain, with_probability = "SchemaBindableWrapper", "BinarySchemaBindable"
    binary_scorer = (
        "BinClassScoreTransform",
        (1, 4),
        with_probability,
        calibrated(linear(3), platt()),
    )
    to_value = mapping("KeyToValueTransform", (1, 1), pair("PredictedLabel"))
    regressor = linear(3, "LinearRegressionExec")
    multiclass_scorer = "MultiClassScoreTrans", (1, 3), plain, one_versus_all(1)
    scorers = {
        "generic": (["Score"], scorer("GenericScoreTransform", (1, 1), plain, regressor, None)),
        "binary": (_BINARY, scorer(*binary_scorer, "BinaryClassification")),
        "named binary": (
            _BINARY,
            scorer(*binary_scorer, "BinaryClassification", terms(2)),
            to_value,
        ),
        "multiclass": (
            _BINARY[:2],
            scorer(*multiclass_scorer, "MultiClassClassification", terms(3)),
            to_value,
        ),
        "clustering": (
            _BINARY[:2],
            scorer("ClusteringScoreTrans", (1, 3), plain, k_means, "Clustering"),
        ),
    }
    for name, (outputs, *steps) in scorers.items():
        yield f"{name} scorer", case(FEATURES, legacy(FEATURES, None, *steps), outputs)

    columns = [Column("V", typed("float32", 3))]
    choose = mapping("ChooseColumnsTransform", (1, 1), pair("V", hidden=1), float_size=4, hidden=1)
    yield "choose", case(columns, legacy(columns, regressor, choose), ["Score"])


def _old_text_cases():
    words, columns = terms(2), [Column("T", typed("string"))]
    a, b = words.data
    norm = pair("N", centred=0, norm="L2", scale=2.0)
    drop = {"float_size": 4, "keep": 0, "names": ["W", "W2"]}
    steps = [
        mapping("TokenizeTextTransform", (1, 1), pair("W", "T", separators=[ord(";")])),
        mapping("CopyTransform", (1, 1), pair("W2", "W")),
        to_key("W", "W", words),
        ngrams("N", "W", (1, 1), [1], [2, 0], [1, 2]),
        mapping("NADropTransform", (1, 1), pair("W")),
        ngrams("K", "W", (1, 3), [2, 1]),
        mapping("CharToken", (1, 1), pair("W", "W2"), markers=1),
        ngrams("C", "W", (1, 2), [2, ord("s")], [ord("0"), 3], [0xE9]),
        mapping("GcnTransform", (1, 2), norm, float_size=4),
        component("DropColumnsTransform", (1, 2), drop),
    ]
    texts = [f"{a}; {b} ;{a}", f"{b};other;;10;{a}", "", ";"]
    yield "featurizer 1.1", case(columns, [wrapped("Text", columns, *steps)], "NKC", T=texts)

    columns = [Column(name, typed("uint32", 3, keys=5)) for name in "AB"]
    settings = {"inputs": ["A", "B"], "length": 2, "skips": 1, "bits": 4, "seed": 1}
    rows = [
        settings
        | {
            "output": f"H{rehashes}{ordered}{every}",
            "rehashes_unigrams": rehashes,
            "ordered": ordered,
            "all_lengths": every,
        }
        for rehashes, ordered, every in itertools.product((0, 1), repeat=3)
    ]
    step = mapping("NgramHashTransform", (1, 2), *rows, float_size=4)
    keys = {"A": [[1, 2, 3], [0, 5, 9]], "B": [[4, 4, 4], [2, 0, 1]]}
    outputs = [row["output"] for row in rows]
    yield (
        "hashed n-grams 1.2",
        case(columns, [step, concat(*outputs), regression(16 * len(rows))], ["Score"], **keys),
    )


def _edge_cases():
    steps = [multiclass(one_versus_all(1, step_at_30), terms(3))]
    yield "every probability 0", case(FEATURES, steps, _BINARY[:2])
    steps, huge = [multiclass(one_versus_all(2), terms(3))], [[1e9, 0, 0], [-INF, 0, 0], [1, 2, 3]]
    yield "softmax of huge scores", case(FEATURES, steps, _BINARY[:2], Features=huge)

    schema = Schema([Column("Key", typed()), Column("Value", typed())])
    table = Table(schema, Values.of("float32", [0, NAN, 1]), learned(3))
    step = mapping("ValueMappingTransformer", (1, 1), pair("V", "Features"))
    step.fields["DefaultMap.idv"] = table
    yield "look-up of NaN", case(FEATURES, [step], "V")

    for words in (terms(3), Values.of("float32", [7, 5, 6])):
        again = to_key("K", "K", Values.of("uint32", [3, 1]), as_text=1)
        again.children["Vocabulary"]["vocabularies"][0]["type"] = typed("uint32", keys=3)
        back = mapping("KeyToValueTransform", (1, 1), pair("V", "K"))
        columns, steps = (
            [Column("T", typed(words.element_type))],
            [to_key("K", "T", words), again, back],
        )
        yield (
            f"keys of keys of {words.element_type}",
            case(columns, steps, "KV", T=words.array().tolist()),
        )

    steps = [mapping("KeyToBinaryTransform", (0, 1), pair("Features", "K")), regression(3)]
    columns = [Column("K", typed("uint32", keys=3))]
    yield "digits of any key", case(columns, steps, ["Score"], K=[0, 3, 4])

    fields = {"normalizes": 1, "fields": 1, "features": 3, "rank": 4, "latent_count": 12}
    fields |= {"weights": learned(3), "latent_weights": learned(3, 1, 4)}
    machine = {"Model": component("FieldAwareFactMacPredict", (1, 1), fields)}
    fields = {"feature_columns": ["Features"], "threshold": learned(), "threshold_column": "Score"}
    row = pair("Features", type=typed(), replacement=learned(1))
    steps = [
        one_hot("Features"),
        mapping("NAReplaceTransform", (1, 2), row),
        component("FAFMPredXfer", (1, 1), fields | {"TrainSchema": Schema(FEATURES)}, machine),
    ]
    columns = [Column("Features", typed("uint32", keys=3))]
    yield "sparse row of zeros", case(columns, steps, _BINARY, Features=[0, 2])


CASES = dict(
    itertools.chain(
        _predictor_cases(),
        _normalizer_cases(),
        _vocabulary_cases(),
        _column_cases(),
        _embedded_cases(),
        _old_model_cases(),
        _old_text_cases(),
        _edge_cases(),
    )
)


def with_saved_model(files):
    fields = {"frozen": 0, "add_batch_dimension": 0, "inputs": ["x"], "outputs": ["y"]}
    if files is not None:
        fields["TFSavedModel"] = SavedModel({path: Memory(data) for path, data in files.items()})
    return case(FEATURES, [component("TensorFlowTransform", (1, 3), fields)], ()).data


def _rare_models():
    """Those that do not convert, or that the judge's release cannot load."""
    keys = [Column("User", typed("uint32", keys=3)), Column("Film", typed("uint32", keys=2))]
    for minor in (1, 2):
        fields = {"rows": 2, "matrix_columns": 3, "rank": 4, "first_key_of_rows": 0}
        fields |= {"row_factors": learned(2, 4), "column_factors": learned(3, 4)}
        factors = component("MFPredictor", (1, minor), fields | {"first_key_of_matrix_columns": 0})
        names = {"column_key": "User", "row_key": "Film", "TrainSchema": Schema(keys)}
        yield (
            f"matrix 1.{minor}",
            model(keys, component("MaFactPredXf", (1, 1), names, {"Model": factors})),
        )

    columns = [*FEATURES, Column("Y", typed()), Column("K", typed("uint32", keys=3))]
    bounds = {"tested": "Y", "minimum": -INF, "maximum": 2.0, "complement": 0}
    shuffle = {"pool_rows": 9, "pool_only": 0, "forced": 1, "source_forced": 0, "seed": 5}
    numbers = [{"name": "R", "counts_rows": 0} | {f"seed_{at}": 200 + at for at in range(4)}]
    steps = [
        component("MissingValueFilter", (1, 1), {"float_size": 4, "tested": ["Y"]}),
        component(
            "RangeFilter",
            (1, 1),
            bounds | {"float_size": 4, "includes_minimum": 1, "includes_maximum": 0},
        ),
        component("SkipTakeFilter", (1, 1), {"skip": 0, "take": 99}),
        component("ShuffleTrans", (1, 2), shuffle),
        component("GenNumTransform", (1, 1), {"float_size": 4, "generated": numbers}),
        component("NopTransform", (1, 1), {}),
        mapping("LabelConvertTransform", (1, 1), pair("L", "K"), float_size=4),
        mapping("LabelIndicatorTransform", (1, 1), pair("I", "K", class_index=1)),
        mapping("CopyTransform", (1, 1), pair("V", "Features")),
    ]
    yield "training steps", legacy(columns, linear(3, "LinearRegressionExec"), *steps)

    forest = ensemble("FastForestRegressionExec", (1, 6), random_trees(2, 3))
    quantiles = scorer("GenericScoreTransform", (1, 1), "QuantileSchemaBindable", forest, None)
    quantiles.children["SchemaBindableMapper"].fields["quantiles"] = [0.1, 0.9]
    by_index = component("ChooseColumnsIdxTrans", (1, 1), {"drops": 0, "indices": [0]})
    yield "quantiles", legacy(FEATURES, None, quantiles)
    yield "by index", legacy(FEATURES, None, by_index)

    names = dict.fromkeys(("decoder_input", "graph_input"), "x")
    names |= dict.fromkeys(("decoder_output", "graph_output"), "y")
    fields = {"float_size": 4, "classes": 2, "TFModel": Embedded(Memory(graphs.LINEAR))}
    classifier = component("ImageClassificationPred", (1, 1), fields | names)
    pictures = Schema([Column("Features", typed("uint8", 0))])
    fields = {"feature_column": "Features", "label_column": None, "TrainSchema": pictures}
    step = component("MulticlassPredXfer", (1, 1), fields, {"Model": classifier})
    yield "image classifier", model(pictures.columns, step)
    yield "wrapper", model(FEATURES, wrapped("TransformWrapper", FEATURES, concat("Features")))
    pixels = pair("P", "I", colours=14, as_floats=1, offset=0.0, scale=1.0, interleaved=0)
    steps = [
        mapping("ImageLoaderTransform", (1, 2), pair("I", "T"), folder=SECRET),
        mapping(
            "ImageScalerTransform",
            (1, 2),
            pair("I", width=2, height=2, resizing="pad", anchor=0),
            float_size=4,
        ),
        mapping("ImagePixelExtractor", (1, 2), pixels, float_size=4),
        mapping("ImagePixelExtractor", (1, 2), pixels),
    ]
    yield "images 1.2", model([Column("T", typed("string"))], chain(*steps))
    custom = component("CustomTransformer", (1, 2), {"contract": "Mine", "assembly": "App"})
    yield "custom mapping", model(FEATURES, custom)
    vectors = mapping(
        "WordEmbeddingsTransform", (1, 1), pair("E", "W"), has_file=0, pretrained_model=1
    )
    yield "embeddings", model([Column("W", typed("string", 2))], vectors)


RARE = {name: write_model(root).whole() for name, root in _rare_models()}
