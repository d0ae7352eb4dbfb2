"""Training loops whose body changes after the window."""

import itertools

from loops import train

START = 7
LONG = 60


def starting(late, body):
    """`body` is also told whether this is one of the `late` iterations."""
    calls = itertools.count()
    return lambda net, h: body(net, h, next(calls) in late)


def run(body, device, late=range(START, 99), iterations=START + 5):
    return train(starting(late, body), device, iterations)


def overwriting_an_output(write):
    def body(net, h, late):
        y = h.tanh()
        if late:
            write(y)
        return h + y

    return body


def overwriting_a_copy(write):
    def body(net, h, late):
        y = h.tanh().clone()
        if late:
            write(y)
        return h + y

    return body
