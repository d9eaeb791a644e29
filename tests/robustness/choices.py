"""Turns a fuzzer's bytes into decisions. Once they run out, each decision is its first option."""


class Choices:
    def __init__(self, data):
        self._bytes = iter(data)

    def up_to(self, most):
        """`most` is at most 255."""
        return next(self._bytes, 0) % (most + 1)

    def pick(self, *options):
        return options[self.up_to(len(options) - 1)]

    def one_in(self, count):
        return self.up_to(count - 1) == count - 1
