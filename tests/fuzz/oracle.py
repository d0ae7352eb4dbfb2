"""Gives everything that a backward reads a private copy of the values that forward used. Uses nothing of gradsafe."""

import contextlib

import torch


class _Saved:
    """A tensor that a backward may read, with a copy of its values and the lines that have written to it since."""

    def __init__(self, tensor, way, earlier):
        self.tensor, self.way, self.earlier = tensor, way, earlier
        self.copy = tensor.detach().clone()
        self.writers = set()
        self._values, self._version = self.copy, tensor._version

    def note_write(self, line):
        """Count `line` among the writers if the values or the version have changed since the last call."""
        if self.tensor._version != self._version or not torch.equal(self.tensor, self._values):
            self.writers.add(line)
            self._values, self._version = self.tensor.detach().clone(), self.tensor._version


def _is_being_made(tensor):
    """Whether the newest node is the tensor's own. Torch 1 does not tell."""
    number = getattr(tensor.grad_fn, "_sequence_nr", None)
    return number is not None and number() == torch.autograd._get_sequence_nr() - 1


class Oracle:
    """Makes the copies, and notes what a backward would have read without them.

    Attributes:
        overwritten: Each way by which a backward would have read other values than forward used. The ways are "saved",
            "ctx", "closure" and "recomputation". A tensor that the user's own hooks would copy has the way "copied",
            and is never noted.
        guilty_lines: The lines that changed the values or the version of a tensor between its save and a backward that
            read it. Only these may be named as culprits.
    """

    def __init__(self, copies_kept=True):
        self._copies_kept = copies_kept
        self.overwritten = set()
        self.guilty_lines = set()
        self._way = "saved"
        self._saved = []
        self._by_address = {}
        self._count_of_saves = 0

    @contextlib.contextmanager
    def copying_saved_tensors(self):
        try:
            with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
                yield
        finally:
            # The saved tensors hold their own graphs, in a cycle that Python cannot collect.
            self.begin_iteration()

    def begin_iteration(self):
        """Forget what was saved, since no program uses a graph in a later iteration."""
        self._saved.clear()
        self._by_address.clear()

    def after_write(self, line):
        for saved in self._saved:
            saved.note_write(line)

    def on_copies(self, way, function, *tensors):
        """Run a function that keeps its arguments for backward without saving them."""
        protect = torch.clone if self._copies_kept else lambda tensor: tensor
        return self._watching(way, tensors, lambda: function(*map(protect, tensors)))

    def once(self, inputs, function, *args, **kwargs):
        """Stand in for a checkpoint: with every saved tensor copied, there is nothing to recompute."""
        self._count_of_saves += 1  # its inputs, which makes a checkpoint around it recompute
        return self._watching("recomputation", inputs, lambda: self.inline("saved", function, *args, **kwargs))

    def once_if_it_saves(self, inputs, function, *args, **kwargs):
        """Stand in for a non-reentrant checkpoint, which recomputes nothing if nothing in it was saved."""
        before = self._count_of_saves

        def compute():
            return self.inline("saved", function, *args, **kwargs)

        return self._watching("recomputation", inputs, compute, lambda: self._count_of_saves > before)

    def inline(self, way, function, *args, **kwargs):
        """Stand in for a worker thread or the user's hooks, either of which would displace the copying."""
        outer, self._way = self._way, way
        try:
            return function(*args, **kwargs)
        finally:
            self._way = outer

    def _pack(self, tensor, way=None):
        # A backward that builds a graph saves our copies, where it would have saved their originals.
        if way is None and _is_being_made(tensor):
            tensor = tensor.detach()  # autograd keeps an output's data, which `.data =` does not reach
        saved = _Saved(tensor, way or self._way, earlier=self._by_address.get(tensor.data_ptr()))
        self._saved.append(saved)
        self._count_of_saves += way is None
        self._by_address[saved.copy.data_ptr()] = saved
        return len(self._saved) - 1

    def _unpack(self, index):
        saved = self._saved[index]
        while saved is not None:
            if saved.way != "copied":
                self.guilty_lines |= saved.writers
                if not torch.equal(saved.tensor.detach(), saved.copy):
                    self.overwritten.add(saved.way)
            saved = saved.earlier
        return self._saved[index].copy

    def _watching(self, way, tensors, compute, is_read=lambda: True):
        watched = [self._pack(tensor, way) for tensor in tensors]

        def compare(_):
            for index in watched:
                self._unpack(index)

        result = compute()
        if result.requires_grad and is_read():
            result.register_hook(compare)
        return result
