"""The limits on what a reader accepts. A file past one is damaged, and is still stored whole."""

from tensorferry.errors import DamagedError

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

MAX_RANK = 64  # NumPy's own limit
MAX_ELEMENTS = 1 << 58  # so that a tensor's size in bytes fits in an int64
MAX_TENSORS = 1_000_000
MAX_NESTING = 100  # messages inside messages; the protobuf library stops here too
MAX_STRUCTURE_BYTES = GIB  # a protobuf file without its payloads
# The structure in a zip, since a tiny zip can inflate hugely. A bigger zip's limit is its size.
MAX_INFLATED_STRUCTURE_BYTES = 128 * MIB
MAX_MESSAGES = 8_000_000  # in a model's protobuf: nodes, attributes, types, dimensions and so on
MAX_FIELDS = 25_000_000  # messages, strings, single numbers and the values of packed lists
# Empty fields let a small file cost much memory. A file may have one field for each 3 of its bytes,
# one message for each 4 and one tensor for each 8, and then this many more.
MAX_EMPTY_FIELDS = 3_000_000
MAX_EMPTY_MESSAGES = 1_000_000
MAX_EMPTY_TENSORS = 100_000
MAX_RUNS = 2 * MAX_TENSORS  # separate stretches of payload in a model's protobuf
MAX_TEXT_FIELDS = 5_000_000  # the library parses text in Python, at some 10 µs a field
MAX_LINE_ESCAPES = 8_000_000  # escapes and spaces in one line of that text
MAX_TEXT_MODEL_BYTES = 256 * MIB  # protobuf text is parsed in memory
MAX_HEADER_BYTES = 100_000_000  # of safetensors, as in its own reader
MAX_HEADER_ITEMS = 12 * MAX_TENSORS  # JSON keys and values in it; a matrix has twelve
MAX_NPY_HEADER_BYTES = MIB
MAX_NPY_EXCESS_BYTES = 8 * MIB  # all of a file's .npy headers, less the usual length of each
MAX_ZIP_ENTRIES = 1_000_000
MAX_ZIP_DIRECTORY_BYTES = 128 * MIB
MAX_FORTRAN_BYTES = GIB  # a column-major array is transposed in memory
MAX_OVERLAP = 64  # how many times over a model's tensors may cover its files
# Each piece of a transposed matrix needs all of it, so the time grows with its size squared.
MAX_TRANSPOSED_BYTES = 256 * MIB
PARSED_GROWTH = 16  # about how many times its size a graph or a record takes once it is parsed


class LimitError(DamagedError):
    """The file passes a limit, so a reader need not try to read it in another way."""


def enforce(amount: int, limit: int, what: str) -> None:
    """Refuse an amount past its limit. `what` is the plural noun that the amount counts."""
    if amount > limit:
        raise LimitError(f"{amount:,} {what} pass the limit of {limit:,}")
