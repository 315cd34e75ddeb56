"""The published times that are kept out of the fit."""

from collections import Counter

from bench.points import held_out, listed


def test_a_third_of_each_family_is_set_aside_whatever_the_order():
    points = listed()
    aside = held_out(points)
    assert aside == held_out(reversed(points))
    sizes = Counter((point.kind, point.family) for point in points)
    chosen = Counter((point.kind, point.family) for point in points if point.id in aside)
    for stratum, size in sizes.items():
        assert abs(chosen[stratum] - size / 3) <= 1


def test_the_measurements_that_were_set_aside_stay_there():
    aside = held_out(listed())
    assert {"tut_v4", "at_hand_90", "at_double_54", "fb_bwd_scalar", "nakb_tkg_fp8"} <= aside
    assert not {"es_t_4096", "fb_bwd_vector", "wan_cmax_7854"} & aside
