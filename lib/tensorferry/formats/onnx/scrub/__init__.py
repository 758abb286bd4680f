"""Remove what an ONNX model learned, and keep its structure.

There are three passes. `fields` removes free text, refuses what it cannot classify, and lists
every holder of values. `flow` finds what each constant is used for. Then every holder on the list
gets a stand-in unless `keeping` gives a reason for it to stay, so an oversight loses a value and
never leaks one.
"""

from tensorferry.formats.onnx.document import Document
from tensorferry.formats.onnx.schema import pb
from tensorferry.formats.onnx.scrub import glow, keeping, ml
from tensorferry.formats.onnx.scrub.attributes import AttributeScrubber
from tensorferry.formats.onnx.scrub.fields import Sweep, names_in
from tensorferry.formats.onnx.scrub.flow import Flow
from tensorferry.formats.onnx.scrub.operators import operator_of
from tensorferry.formats.onnx.scrub.rules import Rule
from tensorferry.formats.onnx.scrub.tensors import Replacer, fills
from tensorferry.formats.scrub import Tally, check_no_overlap, outside_mindspore
from tensorferry.formats.scrub.renaming import rename
from tensorferry.limits import KIB
from tensorferry.options import ScrubOptions
from tensorferry.proto.tables import text

__all__ = ["scrub_document"]


def scrub_document(document: Document, options: ScrubOptions) -> Tally:
    """Scrub a document in place, and mark it. After a RefusedError, it must not be written."""
    model, tally, options = document.proto, Tally(), outside_mindspore(options)
    sweep = Sweep(model, options, tally)
    if sweep.has_bracketed_name:
        rename(names_in(model))
    flow = Flow(model)
    kept = {  # the ids of the holders that keep their values
        key for key, each in flow.constants.items() if keeping.stays(each, document, options, tally)
    }
    staying = (tensor for tensor in sweep.tensors if id(tensor) in kept)
    check_no_overlap(map(document.payload, staying), map(document.payload, sweep.tensors))

    replacer = Replacer(document, options)
    _scrub_tensors(sweep, flow, kept, replacer)
    document.inline((tensor for tensor in sweep.tensors if id(tensor) in kept), KIB)
    attributes = AttributeScrubber(flow, kept, replacer, options, tally)
    for function in model.functions:
        attributes.scrub(function.attribute_proto)
    for node in sweep.nodes:
        forest = fills(options) and operator_of(node) in ml.FORESTS
        stump = ml.cut_to_stump(node, replacer.label(node.op_type), options) if forest else []
        attributes.scrub(node.attribute)
        node.attribute.extend(stump)
    if options.keep_quantization:
        typed: list[pb.TensorProto | pb.ValueInfoProto]
        typed = [*sweep.tensors, *model.graph.input, *model.graph.output]
        for each in typed:
            if glow.is_quantized(each.doc_string):
                tally.keep("quantized type", text(each.name))

    for key, note in tally.notes(options).items():
        model.metadata_props.add(key=key, value=note)
    if options.drop_structural and fills(options):
        tally.cautions.append("without its structural constants, the model may not load")
    document.details |= tally.details()
    document.warnings += tally.warnings()
    return tally


def _scrub_tensors(sweep: Sweep, flow: Flow, kept: set[int], replacer: Replacer) -> None:
    def uses(holder: pb.TensorProto | pb.SparseTensorProto) -> int:
        return flow.constants[id(holder)].value.uses if id(holder) in flow.constants else 0

    done = set(kept)
    for sparse in sweep.sparse_tensors:
        done |= {id(sparse.values), id(sparse.indices)}
        if id(sparse) in kept:
            continue
        # Even clearing a field of an absent message would create that message.
        if sparse.HasField("values"):
            replacer.replace(sparse.values, uses(sparse))
        if sparse.HasField("indices"):
            replacer.replace_indices(sparse)
    for use in flow.attributes.values():
        if use.rule in (Rule.DESCRIPTION, Rule.DISTINCT) and use.attribute.HasField("t"):
            tensor = use.attribute.t
            done.add(id(tensor))
            if use.rule is Rule.DESCRIPTION:
                replacer.empty(tensor)
            else:
                replacer.replace(tensor, 0, distinct=True)
    for tensor in sweep.tensors:
        if id(tensor) not in done:
            replacer.replace(tensor, uses(tensor))
