"""Draws a whole training program, with its oracle and the checker's settings, from an integer seed."""

import random
import re
from dataclasses import dataclass, replace

from fuzz import vocabulary as words
from fuzz.features import CALLBACKS, CHECKPOINTS, NESTED_BACKWARD, OTHERS
from fuzz.forwards import Forward, average
from fuzz.source import Source, Write

WINDOW = 2
ITERATIONS = 4
STARTS = [2, 3, 3, 4, 4, 5, 6, 9, 23]  # of a late fault: as the window closes, soon after it, and long after it
CHAIN_LENGTHS = {100: 15, 600: 4, 16000: 1}  # with how often each is drawn; the longest can overflow the C++ stack

# How a program's faults are arranged, and how often.
PLOTS = {
    "mixed": 60,  # any writes and any order of steps, from the start
    "early-step": 12,  # no write but the steps
    "no-fault": 2,
    "offloading": 6,  # no fault, and the whole forward runs under the user's saved-tensor hooks
    "long-chain": 2,  # no fault, and a deep graph
    "other-thread": 4,  # no fault, and the training runs on a thread that may be older than the checker
    "unseen-write": 8,  # one write that moves no version and goes around the wrappers
    "differing": 8,  # a recomputation that differs, and in half of them any writes
    "late-write": 4,
    "late-step": 3,
    "late-joins": 8,  # a late write to the very tensor that an earlier fault overwrites
    "late-victim": 4,  # a write from the start, whose tensor is saved once more after the window
    "late-and-loud": 3,  # any writes from the start, and a late one that PyTorch would catch
    "late-mixed": 40,  # any writes and any order of steps, all after the window
}
HEALTHY_PLOTS = ("no-fault", "offloading", "long-chain", "other-thread")


@dataclass(frozen=True)
class Program:
    seed: int
    text: str
    oracle: str
    write_lines: dict  # the kind of `Write` on each line that has one
    settings: dict
    plot: str
    features: frozenset  # those that it uses
    start: int  # the first iteration of a late fault

    @property
    def has_unchecked_fault(self):
        """Whether a fault begins after the window, where `always_on=False` has switched the checks off."""
        return self.plot.startswith("late") and self.settings["check_iters"] != "all" and not self.settings["always_on"]

    def without_forward_writes(self):
        """Its recomputations no longer differ either."""

        def cleaned(text):
            lines = text.splitlines()
            loop = next(number for number, line in enumerate(lines, 1) if "for iteration in" in line)
            for number in filter(loop.__gt__, self.write_lines):
                lines[number - 1] = re.sub(r"\S.*", "pass", lines[number - 1], count=1)
            return re.sub(r"counter\(\w+\)", "counter(False)", "\n".join(lines))

        features = self.features - {"differing"}
        return replace(self, text=cleaned(self.text), oracle=cleaned(self.oracle), features=features)


def draw_program(seed, available):
    return _Author(seed, available).program()


class _Author:
    def __init__(self, seed, available):
        self.seed, self.available = seed, available
        self.random = random.Random(seed)
        self.source = Source()
        (self.plot,) = self.random.choices(list(PLOTS), list(PLOTS.values()))
        self.features = self._draw_features()
        writes = self.random.choice([2, 3, 5]) if self.plot in ("mixed", "late-and-loud", "late-mixed") else 0
        writes = self.random.choice([0, 2]) if self.plot == "differing" else writes
        self.forward = Forward(self.random, self.source, self.features, writes, self.plot == "late-mixed")
        self.used = self.forward.used
        self.prefers_closures = self.random.random() < 0.2
        self.settings = {"check_iters": self.random.choice([WINDOW] * (5 if self._is_late else 2) + ["all"])}
        self.settings["always_on"] = self.random.random() < 0.85
        self.start = self.random.choice(STARTS)
        self.period = self.random.choice([1, 1, 1, 2, 4])  # a rare fault escapes the window that it opens
        if self.plot == "other-thread":
            self.used.add(self.random.choice(["new-training-thread", "old-training-thread"]))
        elif self.random.random() < 0.08:
            self.used.add("new-training-thread")

    @property
    def _is_late(self):
        return self.plot.startswith("late")

    def _draw_features(self):
        """A few for each program: with all of them at once, nearly every run would stop."""
        pool = ["function", "modules", "modules"] if self.plot == "late-and-loud" else [*CALLBACKS, *OTHERS]
        drawn = self.random.sample(pool, self.random.choice([0, 1, 1, 2, 2, 3]))
        if set(drawn) & set(CHECKPOINTS) and self.random.random() < 0.4:
            drawn.append(self.random.choice(CHECKPOINTS))
        if self.plot == "differing":
            drawn += ["differing", self.random.choice(["reentrant", "non-reentrant", "hand-written"])]
        features = set(drawn) & self.available
        if self.plot not in ("differing", "mixed", "late-mixed"):
            features.discard("differing")
        if features & {*NESTED_BACKWARD, "selective"}:
            features.discard("create-graph")
        if self.plot == "late-mixed" and features & {*CHECKPOINTS, *words.KEEPERS}:
            features.discard("unwrapped")  # After the window, only a saved tensor's version is compared.
        if self.plot == "offloading":
            features.discard("saved-hooks")  # Old torch refuses nested hooks.
        return features

    def program(self):
        with self.source.suite("def train(make, record, device):"):
            updates = self._setup()
            with self.source.suite("def forward(x, buffer, late):"):
                self._forward()
            with self.source.suite(
                f"for iteration in range({self.start + 2 + self.period if self._is_late else ITERATIONS}):"
            ):
                self._iteration(updates)
        if self.random.random() < 0.1:
            self.used.add("cap")
            self.settings["max_copy_mb"] = self.random.choice([0, 80, 160, 400]) / 2**20  # a tensor has 72 bytes
        text, oracle = "\n".join(self.source.program), "\n".join(self.source.oracle)
        if "create-graph" in self.used and ".data = " in text:
            self.settings["always_on"] = True  # The hooks make such a run exact unnoticed, so it must keep them.
        write_lines = self.source.write_lines
        return Program(self.seed, text, oracle, write_lines, self.settings, self.plot, frozenset(self.used), self.start)

    def _setup(self):
        """Return the statement that updates each weight."""
        layout = self.random.choice(words.WEIGHT_LAYOUTS)
        self.source.add(f"w0, w1 = {layout}(make(6))")
        self.source.add("running, target = make(3), make(3)")
        self.source.add("modules = [Part(w0, w1), OtherPart(w0, w1)]")
        kinds = [kind for kind in words.OPTIMIZERS if kind in self.available or kind not in ("foreach", "fused")]
        kind = self.random.choice([*kinds, "by-hand"])
        self.used |= {kind, layout}
        if kind == "by-hand":
            update = self.random.choice(words.UPDATES_BY_HAND)
            return [update.format(w=weight) for weight in ("w0", "w1")]
        for index in range(2):
            self.source.add(f"optimizer{index} = {words.OPTIMIZERS[kind].format(w=f'w{index}')}")
        return ["optimizer0.step()", "optimizer1.step()"]

    def _forward(self):
        scope = self.forward.start()
        self.forward.statements(scope, self.random.randint(2, 5))
        self._planted_fault(scope)
        self.forward.statements(scope, self.random.randint(0, 2))
        halves = [average(scope.made[index::2]) for index in range(2)]
        losses = [f"(({half} + w{index}) * target).mean()" for index, half in enumerate(halves)]
        if self.plot == "offloading":
            self.source.add(f"activations.watch({', '.join(variable.name for variable in scope.made)})")
        self.source.add(f"return {', '.join(losses)}")

    def _planted_fault(self, scope):
        forward = self.forward
        if self.plot == "long-chain":
            forward.chain(scope, *self.random.choices(list(CHAIN_LENGTHS), list(CHAIN_LENGTHS.values())))
        if self.plot == "differing" and self.features & set(CHECKPOINTS):
            forward.featured(scope, CHECKPOINTS)
        if self.plot in (*HEALTHY_PLOTS, "early-step", "late-step", "differing"):
            return
        if self.plot in ("mixed", "late-mixed"):
            forward.write(scope)
            return
        target = forward.target(scope)
        loud = words.VERSIONED_WRITES + words.RECORDED_WRITES * target.recordable
        silent = words.DATA_WRITES + [words.REBINDING_WRITE] * (not target.is_view)

        pointer = [words.POINTER_WRITE] * ("pointer" in self.available)

        def write_late(templates):
            with self.source.suite("if late:"):
                forward.overwrite(scope, target, templates)

        if self.plot == "unseen-write":
            through_numpy = "numpy" in self.available and self.random.random() < 0.4
            self.used |= {"numpy"} if through_numpy else set()
            forward.overwrite(scope, target, words.NUMPY_WRITES if through_numpy else [words.UNSEEN_WRITE, *pointer])
        elif self.plot == "late-write":
            write_late(self.random.choice([loud, silent]))
        elif self.plot == "late-and-loud":
            write_late([*loud, words.UNWRAPPED_WRITE])
        elif self.plot == "late-victim":
            victim = f"modules[1](torch.mul, {target.name}, w1)"
            forward.define(scope, f"{victim} if late else {target.name} + w1")
            forward.overwrite(scope, target, self.random.choice([loud, silent]))
        else:
            joining = self.random.choice([silent, silent, loud, [words.UNWRAPPED_WRITE, *pointer]])
            before = self.random.random() < 0.7
            if before:
                write_late(joining)
            forward.overwrite(scope, target, self.random.choice([loud, loud, words.DATA_WRITES]))
            if not before:
                write_late(joining)

    def _iteration(self, updates):
        self.source.add(f"late = iteration in range({self.start}, 99, {self.period})")
        self.source.add("w0.grad = w1.grad = None", "w0.grad = w1.grad = None; oracle.begin_iteration()")
        buffer = "make(6)"
        if "numpy" in self.available and self.random.random() < 0.15:
            buffer = "torch.from_numpy(make(6).numpy().copy())"
        self._call_forward(f"make(3), {buffer}, late")
        steps_early = self.plot == "early-step" or (self.plot == "mixed" and self.random.random() < 0.3)
        if self.plot == "late-step" or (self.plot == "late-mixed" and self.random.random() < 0.3):
            with self.source.suite("if late:"):
                self._early_step(updates)
            with self.source.suite("else:"):
                self._steps_last(updates)
        elif steps_early:
            self._early_step(updates)
        else:
            self._steps_last(updates)

    def _call_forward(self, arguments):
        function, arguments = self.random.choice([("forward", arguments), ("modules[0]", f"forward, {arguments}")])
        plain = f"losses = {function}({arguments})"
        if self.plot == "offloading":
            hooks = self.random.choice(words.OFFLOADING_CALLS)
            self.used.add(hooks)
            self.source.add(f"losses = {hooks}({function}, {arguments})", plain)
            self.source.add("activations.count()")
        else:
            self.source.add(plain)

    def _early_step(self, updates):
        order = self.random.sample(range(2), 2)
        if "selective" in self.used:
            # A selective checkpoint allows only one backward, so the first must stay clear of the forward's graph.
            self._step(updates, order[0], f"(w{order[0]} * target).sum().backward()")
        else:
            self._step(updates, order[0], self._backward(order[0]))
        self._step(updates, order[1], self._backward(order[1]))

    def _steps_last(self, updates):
        if "selective" in self.used or self.random.random() < 0.5:
            self._step(updates, 0, "(losses[0] + losses[1]).backward()")
        else:
            self.source.add(self._backward(1))
            self._step(updates, 0, self._backward(0))
        self._step(updates, 1)

    def _backward(self, index):
        if self.features & NESTED_BACKWARD:
            self.settings["ignore"] = ["gradient-leak", "gradient-discarded"]  # true here, and beside the point
            return f"losses[{index}].backward(retain_graph=True)"
        return f"losses[{index}].backward(inputs=[w{index}], retain_graph=True)"

    def _step(self, updates, index, backward=None):
        if backward and self.prefers_closures and "by-hand" not in self.used:
            self.used.add("closure-step")
            self.source.add(f"optimizer{index}.step(lambda: {backward})", writes=Write.WRAPPED)
        else:
            if backward:
                self.source.add(backward)
            self.source.add(updates[index], writes=Write.WRAPPED)
        self.source.add(f"record(w{index}.grad, w{index}, losses[{index}])")
