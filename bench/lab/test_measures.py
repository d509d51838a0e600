"""The lab's arithmetic, on records whose answers are known."""

import unittest

from netlab import measures, report
from netlab.measures import GOODPUT, LONGEST_STALL, SENT_TWICE, STALL_SUM, Median, Record
from netlab.scenarios import EBBTIDE, ONE_PATH, Goal


def lasting(seconds: float) -> Record:
    return Record([(0, 1), (seconds, 1_000_000)], 1_000_001, 0)


class MeasuresTest(unittest.TestCase):
    def test_fifteen_samples_give_the_fourth_and_twelfth(self) -> None:
        self.assertEqual(Median.of(range(15, 0, -1)), Median(8, 4, 12))

    def test_few_samples_give_their_range(self) -> None:
        self.assertEqual(Median.of([3, 1, 2]), Median(2, 1, 3))

    def test_two_zeros_are_a_draw(self) -> None:
        self.assertEqual(Median.of_ratios([0], [0]).value, 1)

    def test_a_download_with_two_stalls(self) -> None:
        record = Record([(at, 125_000) for at in (0, 0.05, 0.3, 0.35, 0.5)], 650_000, 0)
        self.assertAlmostEqual(GOODPUT.of(record), 8)
        self.assertAlmostEqual(LONGEST_STALL.of(record), 250)
        self.assertAlmostEqual(STALL_SUM.of(record), 400)
        self.assertAlmostEqual(SENT_TWICE.of(record), 4)
        self.assertEqual([round(rate) for rate in record.goodput_over_time(0.25)], [8, 8])

    def test_recovery_ends_with_the_stall_that_the_fault_caused(self) -> None:
        arrivals = [(at, 1) for at in (0, 0.9, 1.01, 1.3, 1.31, 2.5)]
        self.assertAlmostEqual(measures.recovery(Record(arrivals, 0, 0, [1])), 0.3)

    def test_the_worst_window_need_not_be_aligned_and_must_be_near_a_move(self) -> None:
        arrivals = [
            (n / 100, 10_000) for n in range(500) if not 120 <= n < 130 and not 400 <= n < 450
        ]
        self.assertAlmostEqual(measures.worst_window(Record(arrivals, 0, 0, [1])), 4.8, delta=0.33)

    def test_jains_index_of_one_share_to_three(self) -> None:
        record = Record([(0, 9), (1, 1)], 0, 0, [], [(1, 3)])
        self.assertAlmostEqual(measures.jain(record, 0.5, 2), 0.8)

    def test_a_goal_compares_rounds_that_both_completed(self) -> None:
        results = {EBBTIDE.name: {0: lasting(9), 1: lasting(1)}, ONE_PATH.name: {1: lasting(2)}}
        self.assertTrue(report.verdict(Goal(GOODPUT, EBBTIDE, ONE_PATH, at_least=1.9), results)[0])
        self.assertFalse(report.verdict(Goal(GOODPUT, EBBTIDE, ONE_PATH, at_least=2.1), results)[0])

    def test_a_goal_can_bound_a_difference(self) -> None:
        results = {EBBTIDE.name: {0: lasting(1.4)}, ONE_PATH.name: {0: lasting(1)}}
        for bound, met in (401, True), (399, False):
            goal = Goal(measures.COMPLETION, EBBTIDE, ONE_PATH, at_most=bound, subtracts=True)
            self.assertEqual(report.verdict(goal, results)[0], met)
