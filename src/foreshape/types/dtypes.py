"""Element types, by name: numpy's where numpy has one."""

from typing import Final

UNKNOWN_DTYPE: Final = "?"

BITS: Final[dict[str, int]] = {
    "bool": 8,
    **{f"{sign}int{bits}": bits for sign in ("", "u") for bits in (2, 4, 8, 16, 32, 64)},
    **{f"float{bits}": bits for bits in (16, 32, 64)},
    "bfloat16": 16,
    **{f"float8_{layout}": 8 for layout in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")},
    "float6_e2m3fn": 6,
    "float6_e3m2fn": 6,
    "float4_e2m1fn": 4,
    **{f"complex{bits}": bits for bits in (32, 64, 128)},
}
DTYPES: Final = frozenset({*BITS, "string", UNKNOWN_DTYPE})

INTEGER_RANGES: Final[dict[str, tuple[int, int]]] = {
    name: (0, 2**bits - 1) if name[0] == "u" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    for name, bits in BITS.items()
    if "int" in name
}
FLOATS: Final = frozenset(name for name in BITS if "float" in name)
