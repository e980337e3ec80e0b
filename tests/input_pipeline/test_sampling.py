import numpy as np

from input_pipeline import sampling


def test_each_epoch_is_a_different_permutation():
    for count in np.random.default_rng(0).integers(20, 5000, 20):
        orders = [sampling.epoch_order(seed, epoch, count) for seed in (0, 1) for epoch in (0, 1)]
        assert all(sorted(order) == list(range(count)) for order in orders)
        assert len({order.tobytes() for order in orders}) == 4


def test_a_draw_depends_on_its_position_and_not_on_its_company():
    everything = sampling.uniform(3, 2, np.arange(100), 5)
    np.testing.assert_array_equal(sampling.uniform(3, 2, np.array([77, 4]), 5), everything[[77, 4]])


def test_the_numbers_are_splitmix64s_so_that_no_release_changes_a_runs_batches():
    def splitmix(*counters):
        state = 0
        for counter in counters:
            state = (state + (counter + 1) * 0x9E3779B97F4A7C15) % 2**64
            state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
            state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
            state ^= state >> 31
        return state

    assert splitmix(0) == 0xE220A8397B1DCDAF  # The generator's published first output.
    expected = sorted(range(50), key=lambda example: splitmix(7, 0, 3, example))
    assert sampling.epoch_order(7, 3, 50).tolist() == expected
    assert sampling.uniform(7, 3, np.array([9]), 2)[0, 1] == (splitmix(7, 1, 3, 9, 1) >> 11) / 2**53
