"""The search for wgmma hazards, on listings that have them and on ones that only come close."""

import pytest

from benchmarks.gpu.sass import wgmma_hazards

FIRST = "HGMMA.64x64x16.F32.BF16 R24, R88, gdesc[UR4], R24, gsb0"
SECOND = "HGMMA.64x64x16.F32.BF16 R24, R92, gdesc[UR4], R24, gsb0"
WAIT, WAIT_FOR_ALL_BUT_ONE = (f"WARPGROUP.DEPBAR.LE gsb0, {left:#x}" for left in (0, 1))


@pytest.mark.parametrize(
    ("code", "guilty"),
    [
        ([FIRST, "MOV R91, R3", WAIT], [1]),
        ([FIRST, "MOV R92, R88", "STS [R88], R89", "ISETP.NE.AND P0, PT, R88, RZ, PT", WAIT, "MOV R88, R3"], []),
        ([FIRST, "LDS.128 R84, [R2]", "LDS.64 R86, [R2]", "LDSM.16.M88.4 R88, [R2]", WAIT], [3]),
        ([FIRST, "IMAD.WIDE R90, R2, R3, R4", "SHFL.BFLY PT, R89, R2, 0x1, 0x1f", WAIT], [1, 2]),
        ([FIRST.removesuffix(", gsb0"), WAIT, "MOV R88, R3"], [2]),  # a wait does not retire an open group
        (["HGMMA.64x64x16.F32.BF16 R24, gdesc[UR4], R24, gsb0", "MOV R88, R3", WAIT], []),  # from shared memory
        ([FIRST, SECOND, WAIT_FOR_ALL_BUT_ONE, "MOV R88, R3", "MOV R92, R3", WAIT], [4]),
        ([FIRST, "@P0 BRA 0x30", WAIT, "MOV R88, R3"], [3]),  # one path skips the wait
        ([FIRST, "BRA 0x30", "MOV R88, R3", WAIT], []),
        # Pipelined loops, which leave a group running as they come round.
        (["LDSM.16.M88.4 R88, [R2]", FIRST, WAIT_FOR_ALL_BUT_ONE, "@P0 BRA 0x0", WAIT], [0]),
        (["MOV R88, R3", FIRST, WAIT_FOR_ALL_BUT_ONE, "MOV R92, R3", SECOND, WAIT_FOR_ALL_BUT_ONE, "@P0 BRA 0x0"], []),
    ],
)
def test_a_write_to_what_an_unfinished_wgmma_reads_is_found(code, guilty):
    listing = "".join(f"  /*{16 * i:04x}*/   {line} ;   /* 0x000fe20000000800 */\n" for i, line in enumerate(code))
    assert wgmma_hazards(listing) == [f"{16 * i:04x}: {code[i]}" for i in guilty]
