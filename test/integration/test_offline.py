"""The CUDA path on GPUs that this machine lacks. Each check needs a process without the interpreter."""

import pytest
from programs import python

# sm_80 and sm_86 get the same code, so the one with less shared memory takes the large tiles.
CHECKS = {
    "sm_80": ["every_kernel_compiles", "float8_is_rounded_once"],
    "sm_89": ["float8_is_rounded_once"],
    "sm_86": [
        "the_largest_tiles_fit",
        "key_ranges_and_the_bias_fit",
        "a_paged_cache_fits",
        "the_spatial_norms_fit_and_move_whole_vectors",
    ],
    "sm_90": [
        "the_largest_tiles_fit",
        "direct_launches_are_tritons_own",
        "a_launch_keeps_its_kernel_loaded",
        "the_spatial_norms_fit_and_move_whole_vectors",
        "channel_norm_spills_little_at_an_odd_image_size",
        "the_wide_kernels_keep_their_loads_in_flight",
        "the_sweep_times_the_wide_kernels_beside_two_reads",
        "rope_moves_whole_vectors_at_any_usual_head_size",
        "float8_is_rounded_once",
    ],
    "gfx942": ["every_kernel_compiles", "the_largest_tiles_fit", "direct_launches_are_tritons_own"],
    "sm_70,sm_75,sm_89,sm_100,sm_120": ["a_sample_compiles_and_fits"],
}


def test_a_paged_cache_fits_an_h100():
    """The quick tier's one use of Triton's compiler."""
    check = "a_paged_cache_fits"
    assert (
        python("test/support/offline.py", "sm_90", check, CUDA_VISIBLE_DEVICES="")
        == f"sm_90 passed: {check}\n"
    )


@pytest.mark.release
@pytest.mark.parametrize("gpus", CHECKS)
def test_the_kernels_compile_fit_and_launch(gpus):
    assert python("test/support/offline.py", gpus, *CHECKS[gpus], CUDA_VISIBLE_DEVICES="").splitlines() == [
        f"{gpu} passed: {check}" for gpu in gpus.split(",") for check in CHECKS[gpus]
    ]


@pytest.mark.release
def test_no_product_reads_an_unwritten_register():
    check = "unequal_heads_are_assembled_right"
    assert (
        python("test/support/offline.py", "sm_90", check, CUDA_VISIBLE_DEVICES="")
        == f"sm_90 passed: {check}\n"
    )


@pytest.mark.release
def test_the_hopper_kernel_compiles_or_gives_way():
    checks = [
        "the_hopper_kernel_compiles_and_fits",
        "large_batches_of_long_sequences_get_the_hopper_kernel",
        "long_histories_take_five_products",
        "many_last_rows_get_the_hopper_kernel",
        "a_failed_build_warns_and_falls_back",
        "a_failed_launch_raises_and_turns_nothing_off",
        "the_log_says_why_the_hopper_kernel_declines",
        "the_hopper_matmul_compiles_and_fits",
        "the_matmul_for_few_rows_compiles_and_fits",
        "the_hopper_matmul_gives_way_to_cublas",
    ]
    assert python("test/support/offline.py", "sm_90", *checks, CUDA_VISIBLE_DEVICES="").splitlines() == [
        f"sm_90 passed: {check}" for check in checks
    ]


@pytest.mark.release
def test_inductor_traces_every_kernel_and_its_copies_compile():
    assert python("test/support/offline_inductor.py", CUDA_VISIBLE_DEVICES="") == "passed\n"


@pytest.mark.release
def test_a_sample_of_widths_keeps_to_its_registers():
    """One width pads its tile the most, and the other needs chunks or a pair of programs."""
    assert (
        python("test/support/spills.py", "bf16", 1056, 14368, CUDA_VISIBLE_DEVICES="") == "checked 46 cases\n"
    )
