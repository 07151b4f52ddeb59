import pytest

from freeride.hooks.waits import Site, TransferTime

pytestmark = pytest.mark.lane("untimed")
MS = 10**6


def taught(lengths_ms, periods_ms=None, expected_ms=0):
    site = Site()
    for length_ms, period_ms in zip(lengths_ms, periods_ms or [0] * len(lengths_ms), strict=True):
        site.record(length_ms * MS, expected_ms * MS, period_ms * MS)
    return site


def test_an_unseen_wait_has_no_forecast():
    assert Site().forecast(0, 5) == (0, 0, False, 0)


def test_one_freak_is_ignored_but_two_are_believed():
    assert taught([20] * 9 + [2]).forecast(0, 0)[:2] == (20 * MS, 0)
    assert taught([20] * 9 + [2, 3]).forecast(0, 0)[:2] == (3 * MS, 0)


def test_old_lengths_are_forgotten():
    assert taught([5] * 20 + [50] * 12).forecast(0, 0)[:2] == (50 * MS, 0)


def test_a_wait_with_a_steady_end_is_forecast_by_its_end():
    site = taught([8, 12, 9, 11, 10, 13, 7, 12], periods_ms=[37] * 8)
    assert site.forecast(0, anchor_ns=1000 * MS)[:2] == (12 * MS, 1037 * MS)
    assert site.forecast(0, anchor_ns=0)[:2] == (8 * MS, 0)


def test_a_wait_with_a_steady_length_is_forecast_by_its_length():
    assert taught([23] * 8, periods_ms=[48, 52, 49, 51, 50, 53, 47, 52]).forecast(0, 1000 * MS)[:2] == (23 * MS, 0)


def test_a_wait_is_erratic_only_if_a_cautious_forecast_would_often_waste_much():
    assert taught([20, 21] * 6).forecast(0, 0) == (20 * MS, 0, False, MS)
    assert not taught([20] * 10 + [500, 900]).forecast(0, 0).is_erratic
    assert taught([10, 14, 18, 22, 26, 30] * 2).forecast(0, 0) == (10 * MS, 0, True, 16 * MS)


def test_a_transfer_takes_about_the_least_that_such_a_call_took_and_a_tiny_one_nothing():
    large, tiny = TransferTime(2**30), TransferTime(4)
    assert large.most_ns > 1000 * MS
    for call_ms in (90, 40, 200):
        large.record(call_ms * MS)
        tiny.record(call_ms * MS)
    assert (large.most_ns, tiny.most_ns) == (50 * MS, 16)


def test_a_callers_figure_is_cut_if_it_was_too_long_and_never_raised():
    assert Site().forecast(100 * MS, 0)[:2] == (100 * MS, 0)
    assert taught([50] * 5, expected_ms=100).forecast(200 * MS, 0)[:2] == (100 * MS, 0)
    assert taught([500] * 5, expected_ms=100).forecast(100 * MS, 0)[:2] == (100 * MS, 0)
