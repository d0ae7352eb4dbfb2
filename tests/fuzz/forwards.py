"""Draws a forward pass: operations, views, writes, and blocks that something else runs."""

import itertools
import re
from dataclasses import dataclass, field, replace

from fuzz import vocabulary as words
from fuzz.features import NESTED_BACKWARD
from fuzz.source import Write

MAX_DEPTH = 3
MAX_BLOCKS = 4


def average(variables):
    """Sums would grow with the program's length, until training diverged."""
    return f"({' + '.join(variable.name for variable in variables)}) / {len(variables)}"


@dataclass(frozen=True)
class Variable:
    """What must be known of a tensor to use it legally."""

    name: str
    requires_grad: bool = True
    is_view: bool = False
    writable: bool = True
    recordable: bool = True  # autograd may record a write to it
    lasting: bool = False  # its storage outlives the iteration
    in_weight: bool = False  # its storage is a weight's


def _kind_of_write(template, target):
    if template in words.NUMPY_WRITES:
        # gradsafe compares the values of a saved tensor that has a NumPy alias, unless it is a parameter.
        return Write.UNSEEN if target.in_weight else Write.NOTICED
    if template in (words.UNSEEN_WRITE, words.POINTER_WRITE):
        return Write.UNSEEN
    return Write.NOTICED if template == words.UNWRAPPED_WRITE else Write.WRAPPED


@dataclass
class Scope:
    """The tensors that one function can name."""

    variables: list
    weights: list
    runners: tuple = ()  # the features that run this function and those around it
    made: list = field(default_factory=list)
    read: list = field(default_factory=list)  # by backward, probably: the writes aim at these

    @property
    def differentiable(self):
        return [variable for variable in self.variables if variable.requires_grad]


class Forward:
    """Adds statements to `source`. `writes` is the weight of a write among them, where the others weigh 7 to 12."""

    def __init__(self, random, source, features, writes, writes_are_late):
        self.condition = "if late: " * writes_are_late
        self.random, self.source, self.features, self.writes = random, source, features, writes
        self.used = set()
        self._numbers = itertools.count()
        self._blocks = 0

    def start(self):
        weights = [Variable(name, recordable=False, lasting=True, in_weight=True) for name in ("w0", "w1")]
        running = Variable("running", requires_grad=False, recordable=False, lasting=True)
        scope = Scope([running], weights)
        self.define(scope, "buffer[:3]", requires_grad=False, is_view=True)
        self.define(scope, "buffer[3:]", requires_grad=False, is_view=True)
        scope.made.clear()
        self.define(scope, "x * 1 + w0")
        self.define(scope, "x.t() + w1")
        return scope

    def statements(self, scope, count):
        choices = [*[self.saving] * 4, self.not_saving, self.view, self.view, *[self.write] * self.writes]
        for position in range(count):
            draw = self.random.choice(choices + [self.featured] * 5 if self._usable(scope) else choices)
            (self.saving if position == 0 and draw == self.write else draw)(scope)

    def define(self, scope, text, oracle=None, **facts):
        variable = Variable(f"v{next(self._numbers)}", **facts)
        self.source.add(f"{variable.name} = {text}", oracle and f"{variable.name} = {oracle}")
        scope.variables.append(variable)
        scope.made.append(variable)
        return variable

    def pick(self, variables):
        """Prefers the newest, so that statements build on each other."""
        return variables[-1 - min(self.random.randrange(len(variables)) for _ in range(2))]

    def operand(self, scope):
        return self.random.choice(scope.weights) if self.random.random() < 0.25 else self.pick(scope.variables)

    def saving(self, scope):
        template = self.random.choice(list(words.SAVING))
        self._compute(scope, template, words.SAVING[template])

    def not_saving(self, scope):
        self._compute(scope, self.random.choice(words.NOT_SAVING), [])

    def chain(self, scope, length):
        """Add a recurrence, whose graph has three nodes for each of its steps."""
        state = self.define(scope, f"{self.pick(scope.differentiable).name} * 1").name
        with self.source.suite(f"for _ in range({length}):"):
            self.source.add(f"{state} = ({state} * 0.9 + {self.random.choice(scope.weights).name}).tanh()")

    def _compute(self, scope, template, saved):
        named = {"a": self.pick(scope.variables), "b": self.pick(scope.variables)}
        named["w"] = self.random.choice(scope.weights)
        named = {key: variable for key, variable in named.items() if f"{{{key}}}" in template}
        text = template.format(**{key: variable.name for key, variable in named.items()})
        named["result"] = self.define(scope, text, requires_grad=any(each.requires_grad for each in named.values()))
        scope.read += [named[key] for key in saved]

    def view(self, scope):
        base, kind = self.operand(scope), self.random.choice(["view", "view", "detach", "expand", "offset"])
        if kind == "offset":
            whole = f"whole{next(self._numbers)}"
            self.source.add(f"{whole} = torch.cat([{base.name}, {self.pick(scope.differentiable).name}])")
            for start in self.random.sample(range(4), 2):
                self.define(scope, f"{whole}[{start}:{start + 3}]", is_view=True)
            return
        template = {"detach": "{a}.detach()", "expand": words.EXPANDED}.get(kind) or self.random.choice(words.VIEWS)
        view = self._alias(scope, base, template, kind != "detach", kind != "expand")
        if base in scope.read:
            scope.read.append(view)

    def _alias(self, scope, base, template, requires_grad, writable=True):
        return self.define(
            scope,
            template.format(a=base.name),
            requires_grad=base.requires_grad and requires_grad,
            is_view=True,
            writable=base.writable and writable,
            recordable=base.recordable,
            lasting=base.lasting,
            in_weight=base.in_weight,
        )

    def target(self, scope):
        """A tensor to overwrite."""
        likely = [variable for variable in scope.read if variable.writable]
        if likely and self.random.random() < 0.8:
            return self.random.choice(likely)
        writable = [variable for variable in scope.variables if variable.writable]
        return self.pick(writable) if writable else self.define(scope, f"{scope.differentiable[0].name} + 1")

    def write(self, scope):
        target = self.target(scope)
        kinds = [words.VERSIONED_WRITES, words.DATA_WRITES]
        kinds += [words.RECORDED_WRITES] * 2 * target.recordable
        kinds += [words.WRITES_WITH_OPERAND] * (target.recordable and target.requires_grad)
        special = {"unwrapped": [words.UNWRAPPED_WRITE], "pointer": [words.POINTER_WRITE]}
        if not target.is_view:
            special["rebinding"] = [words.REBINDING_WRITE]
            special["metadata"] = words.METADATA_WRITES if target.recordable else []
        usable = [name for name, templates in special.items() if templates and name in self.features]
        if usable and self.random.random() < 0.6:
            feature = self.random.choice(usable)
            self.used.add(feature)
            kinds = [special[feature]]
        self.overwrite(scope, target, self.random.choice(kinds))

    def overwrite(self, scope, target, templates):
        template = self.random.choice(templates)
        text = template.format(a=target.name, b=self.pick(scope.variables).name)
        self.source.add(self.condition + text, writes=_kind_of_write(template, target))
        if scope.runners:
            self.used.add("write-in-block")

    def _usable(self, scope):
        usable = {*words.KEEPERS, "function", "autocast"}
        if not scope.runners:
            usable.add("create-graph")
        if len(scope.runners) < MAX_DEPTH and self._blocks < MAX_BLOCKS:
            usable |= {*words.CHECKPOINT_CALLS, "modules", "thread", "saved-hooks"}
        # Old torch refuses nested hooks, and the thread of a nested worker would order its nodes at random.
        usable -= {"saved-hooks", "thread"} & set(scope.runners)
        return sorted(usable & self.features)

    def featured(self, scope, preferred=()):
        usable = self._usable(scope)
        if not usable:
            return
        feature = self.random.choice([name for name in usable if name in preferred] or usable)
        self.used.add(feature)
        first, second = self.pick(scope.differentiable), self.operand(scope)
        scope.read += [first, second]
        a, b = first.name, second.name
        if feature in words.KEEPERS:
            if set(scope.runners) & set(words.CHECKPOINT_CALLS):
                self.used.add("keeper-in-checkpoint")
            function, way = self.random.choice(words.KEEPERS[feature])
            self.define(scope, f"{function}({a}, {b})", f"oracle.on_copies({way!r}, {function}, {a}, {b})")
        elif feature == "function":
            self.define(scope, f"SavedProduct.apply({a}, {b})")
        elif feature == "create-graph":
            w = self.random.choice(scope.weights).name
            self.define(scope, f"torch.autograd.grad(({a}.sin() + {w}.sin()).sum(), {w}, create_graph=True)[0]")
        elif feature == "autocast":
            self._autocast(scope, a, self.random.choice(scope.weights).name)
        else:
            self._block(scope, feature, first, second)

    def _autocast(self, scope, a, w):
        product = f"lambda rows: rows @ {w}"
        checkpoints = sorted(self.features & {"reentrant", "non-reentrant"})
        if checkpoints and self.random.random() < 0.5:
            kind = self.random.choice(checkpoints)
            self.used.add(kind)
            call = words.CHECKPOINT_CALLS[kind]
            text = f"under_autocast(device, {call}, {product}, {a})"
            self.define(scope, text, f"under_autocast(device, oracle.once, [{a}, {w}], {product}, {a})")
        else:
            self.define(scope, f"under_autocast(device, {product}, {a})")

    def _block(self, scope, feature, first, second):
        number = self._blocks
        self._blocks += 1
        passed_by = self.random.choice(["position", "list", "closure", *["keyword"] * (feature not in NESTED_BACKWARD)])
        if feature in NESTED_BACKWARD and passed_by != "position" and second.requires_grad and not second.lasting:
            second = self._alias(scope, second, "{a}.detach()", False)  # the nested backward would free its graph
        parameter, argument, name = {
            "position": (f", q{number}", f", {second.name}", f"q{number}"),
            "keyword": (f", q{number}", f", q{number}={second.name}", f"q{number}"),
            "list": (f", q{number}", f", [{second.name}]", f"q{number}[0]"),
            "closure": ("", "", second.name),
        }[passed_by]
        differs = "differing" in self.features and feature in words.CHECKPOINT_CALLS and feature != "selective"
        if differs:
            self.used.add("differing")
            self.source.add(f"runs{number} = counter({'late' if self.condition else True})")
        first_line = len(self.source.program)
        with self.source.suite(f"def block{number}(p{number}{parameter}):"):
            inputs = [replace(second, name=name), replace(first, name=f"p{number}")]
            inner = self._inner_scope(scope, feature, inputs)
            self.statements(inner, self.random.randint(1, 3))
            if differs:
                operand = self.pick(inner.differentiable).name
                self.define(inner, self.random.choice(words.DIFFERING).format(a=operand, n=f"next(runs{number})"))
            self.source.add(f"return {average([*inner.made, *inputs])}")
        body = "\n".join(self.source.program[first_line:])
        weights = [weight for weight in scope.weights if re.search(rf"\b{weight.name}\b", body)]
        scope.read += weights
        call, stand_in = self._runner(feature, [first, second, *weights])
        arguments = f"block{number}, {first.name}{argument})"
        self.define(scope, call + arguments, stand_in + arguments)
        if feature in words.CHECKPOINT_CALLS and set(scope.runners) & set(words.CHECKPOINT_CALLS):
            self.used.add("nested-checkpoints")

    def _inner_scope(self, scope, feature, inputs):
        def borrowed(variable):
            # A recomputation repeats its writes, which on a lasting tensor would change later forward passes.
            repeated = variable.lasting and feature in words.CHECKPOINT_CALLS
            return replace(variable, recordable=False, writable=variable.writable and not repeated)

        return Scope(list(map(borrowed, inputs)), list(map(borrowed, scope.weights)), (*scope.runners, feature))

    def _runner(self, feature, inputs):
        """The start of the call that runs a block, in the program and in the oracle."""
        if feature == "modules":
            return (f"modules[{self.random.randrange(2)}](",) * 2
        if feature == "thread":
            return "on_worker(", "oracle.inline('saved', "
        if feature == "saved-hooks":
            call = self.random.choice(list(words.HOOK_CALLS))
            return f"{call}(", f"oracle.inline({words.HOOK_CALLS[call]!r}, "
        once = "once" if feature in NESTED_BACKWARD else "once_if_it_saves"
        return f"{words.CHECKPOINT_CALLS[feature]}(", f"oracle.{once}([{', '.join(each.name for each in inputs)}], "
