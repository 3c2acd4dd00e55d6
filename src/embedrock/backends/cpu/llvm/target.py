"""The processor that code is generated for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str = ""
    """The processor's features as LLVM spells them, such as "+avx2,-avx512f"."""

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @property
    def converts_float16(self) -> bool:
        return self.has("f16c") or not self.is_x86
