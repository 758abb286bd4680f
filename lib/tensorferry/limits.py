"""The limits on what a reader accepts. A file past one is damaged, and is still stored whole."""

from tensorferry.errors import DamagedError

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

MAX_RANK = 64  # NumPy's own limit
MAX_ELEMENTS = 1 << 58  # so that a tensor's size in bytes fits in an int64
MAX_TENSORS = 1_000_000
MAX_NESTING = 100  # messages inside messages; the protobuf library stops here too
MAX_STRUCTURE_BYTES = GIB  # a protobuf file less its payloads
MAX_TEXT_MODEL_BYTES = 256 * MIB  # protobuf text is parsed in memory
MAX_HEADER_BYTES = 100_000_000  # of safetensors, as in its own reader
MAX_NPY_HEADER_BYTES = MIB
MAX_ZIP_DIRECTORY_BYTES = 128 * MIB  # about a million entries
MAX_FORTRAN_BYTES = GIB  # a column-major array is transposed in memory
MAX_OVERLAP = 64  # how many times over a model's tensors may cover its files


def enforce(amount: int, limit: int, what: str) -> None:
    """Refuse an amount past its limit. `what` is the plural noun that the amount counts."""
    if amount > limit:
        raise DamagedError(f"{amount:,} {what} pass the limit of {limit:,}")
