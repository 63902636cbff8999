"""The check for unwritten registers finds them, so that its silence elsewhere means something."""

import pytest
import sass

PRODUCT = "HGMMA.64x32x16.F32.BF16 R40, R24, gdesc[UR4], R40"


def listing(*lines):
    return "\n".join(line if line.endswith(":") else f"  /*0010*/ {line} ;" for line in lines)


@pytest.mark.parametrize(
    ("lines", "is_sound"),
    [
        (["ULDC.64 UR6, c[0x0][0x210]"], True),
        (["UMOV UR6, 0x400"], False),
        (["UMOV UR7, URZ", "UIADD3 UR6, UP0, UR6, 0x2, URZ"], False),
        (["UMOV UR7, UR9", "ULDC.64 UR6, c[0x0][0x210]"], True),
        (["@P0 BRA `(.L_x_0)", "ULDC.64 UR6, c[0x0][0x210]", ".L_x_0:"], False),
        (["MOV R2, UR6", "ULDC.64 UR6, c[0x0][0x210]"], True),
        (["MOV R2, UR6", "ULDC.64 UR6, c[0x0][0x210]", "R2UR UR6, R2"], False),
    ],
    ids=["written", "half written", "added to", "a dead move", "written in a branch", "spilled", "restored"],
)
def test_a_descriptor_must_be_written_on_every_path(lines, is_sound):
    assert sass.unwritten_reads(listing(*lines, PRODUCT, "EXIT")) == ([] if is_sound else [f"{PRODUCT} "])


def test_one_address_with_two_layouts():
    wide, narrow = "or.b64 %rd2, %rd1, 4611686293305294848;", "add.s64 %rd3, %rd1, -9223371899415822334;"
    assert sass.addresses_with_two_layouts(wide + wide) == []
    assert sass.addresses_with_two_layouts(wide + narrow) == ["%rd1"]
