import unittest

from stock import total


class Total(unittest.TestCase):
    def test_every_price_counts(self):
        self.assertEqual(total([1, 2, 3]), 6)
