"""The checksum of a run's rows, which `--resume` compares. It does not depend on parts, nor on the number of ranks."""

import zlib

from embedrock.data.dataset.examples import Examples
from embedrock.exchange import Exchange, gather

_POLYNOMIAL, _ONE = 0xEDB88320, 1 << 31  # CRC-32 keeps the lowest power in the highest bit


class Fingerprint:
    """Holds the CRC-32 of each of the first so many `arrays` of `Examples`."""

    def __init__(self, arrays: int) -> None:
        self._sums = [(0, 0)] * arrays  # each CRC, and the bytes that it covers

    def add(self, examples: Examples) -> None:
        pairs = zip(examples.arrays, self._sums, strict=False)
        self._sums = [(zlib.crc32(array.ravel().data, crc), size + array.nbytes) for array, (crc, size) in pairs]

    def merge(self, exchange: Exchange) -> None:
        """Cover all ranks' rows, in the order of the ranks."""
        self._sums, *later = gather(exchange, self._sums)
        for sums in later:
            pairs = zip(self._sums, sums, strict=True)
            self._sums = [(_shifted(crc, more) ^ other, size + more) for (crc, size), (other, more) in pairs]

    def __str__(self) -> str:
        return "".join(f"{crc:08x}" for crc, _ in self._sums)


def _shifted(crc: int, size: int) -> int:
    """Multiply by x to the power of the bits in `size` bytes. That is what data which follows does to a CRC."""
    power = _ONE >> 8
    for bit in range(size.bit_length()):
        crc, power = _product(crc, power) if size >> bit & 1 else crc, _product(power, power)
    return crc


def _product(a: int, b: int) -> int:
    product = 0
    for degree in range(32):
        product ^= b if a & _ONE >> degree else 0
        b = b >> 1 ^ (_POLYNOMIAL if b & 1 else 0)
    return product
