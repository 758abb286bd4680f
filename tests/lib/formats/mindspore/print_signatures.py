"""Print the inputs of MindSpore's operators, which the scrubber keeps as `signatures.txt`.

Run it with the Python of an environment that has MindSpore:

    python tests/lib/formats/mindspore/print_signatures.py \
        > lib/tensorferry/formats/mindspore/scrub/signatures.txt
"""

import importlib
import inspect
import pkgutil
import re

import mindspore
from mindspore.ops import Primitive, operations
from mindspore.ops.auto_generate import gen_ops_prim


def operators(module):
    return {
        name: each
        for name, each in vars(module).items()
        if inspect.isclass(each) and issubclass(each, Primitive) and not name.startswith("_")
    }


def arguments(method):
    return list(inspect.signature(method).parameters)[1:]


def declared_inputs(operator):
    """The older operators name their inputs in their constructors, and keep settings apart."""
    if not inspect.isfunction(operator.__init__):
        return []
    found = re.search(r"inputs=\[(.*?)\]", inspect.getsource(operator.__init__), re.S)
    return re.findall(r"\w+", found[1]) if found else []


signatures = {}
for info in pkgutil.iter_modules(operations.__path__):
    module = importlib.import_module(f"{operations.__name__}.{info.name}")
    signatures |= {name: declared_inputs(each) for name, each in operators(module).items()}
for name, each in operators(gen_ops_prim).items():
    if each.__module__ == gen_ops_prim.__name__:
        settings = [f"={setting}" for setting in arguments(each.__init__)]
        signatures[name] = arguments(each.__call__) + settings

print(f"# Made by print_signatures.py from MindSpore {mindspore.__version__}. Do not edit.")
print("# An operator, then its inputs. `=` marks an argument of its constructor.")
for name, inputs in sorted(signatures.items()):
    if len(inputs) > 1 or any(re.search("shape|size", each) for each in inputs):
        print(name, *inputs)
